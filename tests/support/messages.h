#pragma once

// Messages for tests that drive the protocol's cores directly.

#include <cstdint>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"

namespace paceline::test {

inline wire::ToMember welcome(int rank, int workers, int servers, wire::Mode mode = wire::SYNC) {
  wire::ToMember message;
  message.mutable_stamp()->set_job(1);
  message.mutable_stamp()->set_generation(1);
  message.mutable_welcome()->set_rank(rank);
  message.mutable_welcome()->set_workers(workers);
  message.mutable_welcome()->set_mode(mode);
  for (int i = 0; i < servers; ++i) message.mutable_welcome()->add_servers();
  return message;
}

// Keys named "key0", "key1" and so on.
inline wire::Declaration declaration(const std::vector<std::uint64_t>& sizes, int servers) {
  wire::Declaration message;
  ChunkLayout layout(servers);
  for (const std::uint64_t size : sizes) {
    wire::Key& key = *message.add_keys();
    key.set_name("key" + std::to_string(layout.add_key(size)));
    key.add_shape(size);
  }
  message.set_layout(layout.fingerprint());
  return message;
}

inline Packet<wire::ToScheduler> join(wire::Role role, int rank, wire::Mode mode = wire::SYNC) {
  Packet<wire::ToScheduler> packet;
  wire::Join& message = *packet.header.mutable_join();
  message.set_protocol(kProtocolVersion);
  message.set_role(role);
  message.set_rank(rank);
  message.set_mode(mode);
  message.set_host("host");
  return packet;
}

}  // namespace paceline::test
