// Conversations with each reader of messages: the scheduler, a server, a worker and the launcher.
// The first byte picks the reader and its state. Each message is then a byte for its sender and
// frames, a byte for its length, and its header. Only Error may come out.

#include <array>

#include "common/base/error.h"
#include "launcher/agent/agent_line.h"
#include "proto/agent.pb.h"
#include "scheduler/checkpoint/model_collector.h"
#include "scheduler/export/row_collector.h"
#include "scheduler/job/job.h"
#include "scheduler/record/metrics.h"
#include "scheduler/record/table_totals.h"
#include "server/shard_set.h"
#include "tests/support/messages.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/exchange/collective_client.h"

namespace paceline {
namespace {

const std::vector<std::uint64_t> kSizes{4, 7, kChunkElements + 4};

struct Message {
  int sender = 0;  // 0 to 3
  std::string header;
  std::vector<Payload> frames;
};

std::vector<Message> split(std::string_view bytes) {
  static const std::array<Payload, 4> frames{
      copy_payload(std::vector<float>(4, 1)), copy_payload(std::vector<float>(7, 3e38F)),
      copy_payload(std::vector<float>(kChunkElements, 2)), Payload()};
  std::vector<Message> messages;
  while (bytes.size() >= 2) {
    const auto choice = static_cast<unsigned char>(bytes[0]);
    const std::string_view header = bytes.substr(2, static_cast<unsigned char>(bytes[1]));
    Message& message = messages.emplace_back(Message{choice & 3, std::string(header)});
    for (int i = 0; i < (choice >> 2) % 4 && i < 2; ++i)
      message.frames.push_back(frames[(choice >> (4 + 2 * i)) & 3]);
    bytes.remove_prefix(2 + header.size());
  }
  return messages;
}

// The counts of a fixed and a growing table are in, and their rows are asked for.
RowCollector reading_rows() {
  std::vector<wire::Key> keys(2);
  for (wire::Key& key : keys) key.mutable_table()->set_width(1);
  keys[0].mutable_table()->set_rows(7);
  RowCollector rows(tables_to_export(keys, {}), 1);
  wire::RowAnswer count;
  count.set_rows_held(4);
  for (const RowCollector::Request& request : rows.take_requests(false)) {
    count.set_serial(request.message.scans(0).serial());
    rows.add(count, {});
  }
  rows.place(std::vector<std::uint64_t>{0, 100, 200});
  rows.take_requests(true);
  return rows;
}

// A job, and what the scheduler does with its events, without files.
class CollectedJob {
 public:
  CollectedJob() { tables_.declare(0, {}); }

  void receive(const std::string& peer, const Packet<wire::ToScheduler>& packet, Time now) {
    job_.receive(peer, packet, now);
    collect();
    job_.tick(now);
    collect();
  }

 private:
  void collect() {
    while (const std::optional<Effects> effects = job_.next_effects()) {
      try {
        for (const job_event::Any& event : effects->events) on_event(event);
      } catch (const Error& error) {
        job_.abort(error.what());
      }
    }
  }

  void on_event(const job_event::Any& event) {
    const auto* agreed = std::get_if<job_event::Agreed>(&event);
    if (agreed != nullptr && agreed->barrier.has_declaration())
      model_.declare(agreed->barrier.declaration());
    const auto* received = std::get_if<job_event::Received>(&event);
    if (received == nullptr) return;
    const wire::ToScheduler& message = received->packet.header;
    if (message.has_weights()) model_.add(message.weights(), received->packet.payloads);
    if (message.has_rows()) rows_.add(message.rows(), received->packet.payloads);
    tables_.add(received->from->peer, message.account().server().tables());
    tables_.log_lines();
    if (message.has_step()) metrics_.add(received->from->rank, message.step());
    if (message.has_epoch()) metrics_.add(received->from->rank, message.epoch());
    if (message.has_validation()) metrics_.add(message.validation());
  }

  Job job_{{.workers = 2, .servers = 1}};
  ModelCollector model_{1};
  RowCollector rows_ = reading_rows();
  TableTotals tables_;
  Metrics metrics_{2, wire::SYNC};
};

void talk_to_scheduler(const std::vector<Message>& messages, int stage) {
  CollectedJob job;
  const auto tell_workers = [&](const auto& fill) {
    Packet<wire::ToScheduler> packet;
    fill(packet.header);
    for (const char* worker : {"0", "1"}) job.receive(worker, packet, {});
  };
  job.receive("0", test::join(wire::WORKER, 0), {});
  job.receive("2", test::join(wire::SERVER, 0), {});
  if (stage >= 1) job.receive("1", test::join(wire::WORKER, 1), {});
  if (stage >= 2) {
    tell_workers([](auto& header) {
      *header.mutable_barrier()->mutable_declaration() = test::declaration(kSizes, 1);
    });
  }
  if (stage >= 3) tell_workers([](auto& header) { header.mutable_leave(); });
  Time now;
  for (const Message& message : messages) {
    Packet<wire::ToScheduler> packet{.payloads = message.frames};
    if (!packet.header.ParseFromString(message.header)) continue;
    job.receive(std::to_string(message.sender), packet, now += Seconds(0.5));
  }
}

void talk_to_server(const std::vector<Message>& messages, int stage) {
  const wire::ToMember welcome = test::welcome(0, 2, 1, stage % 2 == 0 ? wire::SYNC : wire::ASYNC);
  std::vector<float> segment(32);
  ShardSet shard(welcome, std::uint64_t{1} << 24);
  wire::Attachment attachment;
  attachment.set_job(welcome.stamp().job());
  shard.attach(attachment, std::as_writable_bytes(std::span(segment)));
  std::array<std::uint64_t, 2> sent{};
  // Stamps are made right, or nearly every message would stop there.
  const auto deliver = [&](Packet<wire::ToServer> packet, int sender) {
    if (sender < 2) {
      packet.header.set_worker(sender);
      *packet.header.mutable_stamp() = welcome.stamp();
      packet.header.mutable_stamp()->set_sequence(sent[sender]++);
    }
    shard.receive(std::move(packet));
  };
  if (stage < 2) {
    Packet<wire::ToServer> keys;
    *keys.header.mutable_declaration() = test::declaration(kSizes, 1);
    deliver(keys, 0);
  }
  for (const Message& message : messages) {
    if (message.sender == 3) {  // the scheduler
      Packet<wire::ToMember> order{.payloads = message.frames};
      if (!order.header.ParseFromString(message.header)) continue;
      *order.header.mutable_stamp() = welcome.stamp();
      shard.on_order(order.header, order.payloads);
      shard.take_reports();
    } else {
      Packet<wire::ToServer> packet{.payloads = message.frames};
      if (!packet.header.ParseFromString(message.header)) continue;
      deliver(std::move(packet), message.sender);
    }
    shard.work(kChunkElements);
    shard.next_reply(message.sender % 2);
    shard.next_checkpoint_part();
  }
}

void talk_to_worker(const std::vector<Message>& messages, int stage) {
  const wire::ToMember welcome = test::welcome(0, 1, 1);
  Client client(welcome);
  client.declare(test::declaration(kSizes, 1));
  std::vector<std::vector<float>> values;
  for (const std::uint64_t size : kSizes) {
    float* memory = values.emplace_back(size).data();
    client.start({{.kind = static_cast<wire::Request::Kind>(stage),
                   .key = static_cast<std::uint32_t>(values.size() - 1)},
                  {.source = {memory}, .target = {memory}}});
  }
  CollectiveClient collectives(1);
  std::array<std::byte, 8> bytes{};
  wire::Collective call;
  call.set_kind(static_cast<wire::Collective::Kind>(stage));
  collectives.start(call, bytes);
  call.set_name("r");
  call.set_kind(wire::Collective::ROW_SUM);
  call.mutable_rows()->set_width(4);
  const std::array<std::uint64_t, 3> ids{0, 1, 2};
  const auto own = std::make_shared<const Rows>(coalesce(ids, std::vector<float>(12, 1), 4));
  collectives.start(call, RowsToSum{own, std::make_shared<Rows>(), 1});
  while (client.next_request(0)) continue;
  std::uint64_t sequence = 0;
  for (const Message& message : messages) {
    Packet<wire::ToWorker> packet{.payloads = message.frames};
    if (!packet.header.ParseFromString(message.header)) continue;
    *packet.header.mutable_stamp() = welcome.stamp();
    packet.header.mutable_stamp()->set_sequence(sequence++);
    client.receive(0, packet);
    while (collectives.next_request(0)) continue;
    if (packet.header.has_collective()) collectives.receive(0, packet);
  }
}

void talk_to_launcher(const std::vector<Message>& messages) {
  AgentLineReader reader;
  for (const Message& message : messages) {
    for (const auto& line :
         reader.add(message.sender == 0 ? to_agent_line(message.header) : message.header)) {
      if (wire::FromAgent news; !news.ParseFromString(line.bytes))
        wire::Assignment().ParseFromString(line.bytes);
    }
  }
}

}  // namespace
}  // namespace paceline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  if (size == 0) return 0;
  const std::vector<Message> messages = split({reinterpret_cast<const char*>(data + 1), size - 1});
  const int stage = (data[0] >> 2) % 4;
  try {
    if (data[0] % 4 == 0) talk_to_scheduler(messages, stage);
    if (data[0] % 4 == 1) talk_to_server(messages, stage);
    if (data[0] % 4 == 2) talk_to_worker(messages, stage);
    if (data[0] % 4 == 3) talk_to_launcher(messages);
  } catch (const Error&) {
    // It would end the job with a message.
  }
  return 0;
}
