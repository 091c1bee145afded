// Two workers, a primary and a backup talk about tables. The input chooses each request, and may
// damage any message on its way. Only Error may come out, and nothing at all if none was damaged.

#include <array>
#include <string_view>

#include "common/base/error.h"
#include "server/shard.h"
#include "tests/support/messages.h"
#include "tests/support/toy_tables.h"
#include "worker/kvstore/exchange/client.h"

namespace paceline::test {
namespace {

wire::ToMember welcome_with_backups(wire::Mode mode) {
  wire::ToMember message = welcome(0, 2, 8, mode);
  message.mutable_welcome()->mutable_shard_map();
  return message;
}

class TableConversation {
 public:
  TableConversation(std::string_view input, wire::Mode mode)
      : input_(input),
        primary_(welcome_with_backups(mode)),
        backup_(welcome_with_backups(mode)),
        clients_{Client(welcome(0, 2, 8, mode)), Client(welcome(1, 2, 8, mode))} {
    backup_.begin_epoch(false);
    for (Client& client : clients_) client.declare(toy_declaration(8));
    primary_.receive(clients_[0].next_request(0).value());
  }

  bool is_damaged() const { return damaged_; }

  void run() {
    for (int turn = 0; turn < 64 && !input_.empty(); ++turn) {
      const unsigned choice = take();
      if (choice == 0 && !std::exchange(has_backup_, true)) primary_.add_backup(1, false);
      const int worker = static_cast<int>(choice % 2);
      // Only shard 0 answers, so no batch ends, but each of its shares does.
      clients_[worker].start({{request(choice / 2 % 3, worker, choice / 6 % 6)}, [] {}});
      exchange();
    }
  }

 private:
  unsigned take() {
    if (input_.empty()) return 0;
    return static_cast<unsigned char>(std::exchange(input_, input_.substr(1)).front());
  }

  TableRequest request(std::uint32_t table, int worker, unsigned kind) {
    if (kind == 0) return toy_restart(table);
    if (kind == 1) {
      return TableScan{.table = table,
                       .first_place = std::uint64_t{take()} << 53,
                       .most_rows = take() % 4,
                       .target = std::make_shared<ScannedRows>()};
    }
    TableFetch fetch = toy_fetch(table, toy_batch(table, worker, take()), kind == 2);
    if (kind == 5) return toy_push(table, worker, fetch.target->rows);
    fetch.kind = static_cast<TableFetch::Kind>(kind - 2);
    if (kind == 2) fetch.array = static_cast<wire::RowArray>(take() % 3);
    fetch.optimizer = to_wire(RowOptimizer{.rule = RowRule::kSparseAdam});
    return fetch;
  }

  template <typename Header>
  Packet<Header> carry(Packet<Header> packet) {
    const unsigned harm = take();
    if (harm < 240) return packet;
    damaged_ = true;
    if (harm == 240 && !packet.payloads.empty()) packet.payloads.pop_back();
    if (harm == 241) packet.payloads.push_back(copy_payload(std::vector<float>(take(), 3e38F)));
    if (harm == 242 && !packet.payloads.empty())
      packet.payloads[0].values = packet.payloads[0].values.subspan(1);
    std::string bytes = packet.header.SerializeAsString();
    for (unsigned count = 242; count < harm; ++count) {
      const std::size_t high = take();
      const std::size_t place = (high * 256 + take()) % bytes.size();
      bytes[place] = static_cast<char>(take());
    }
    if (!packet.header.ParseFromString(bytes)) fail("the header is malformed");
    return packet;
  }

  void exchange() {
    for (Client& client : clients_) {
      while (auto request = client.next_request(0)) primary_.receive(carry(std::move(*request)));
    }
    primary_.work(kServerSliceElements);
    if (has_backup_) replicate();
    for (int worker = 0; worker < 2; ++worker) {
      while (auto reply = primary_.next_reply(worker))
        clients_[worker].receive(0, carry(std::move(*reply)));
    }
  }

  void replicate() {
    while (auto sent = primary_.log().next_message(1, kMessageElements)) {
      const std::uint64_t count = sent->header.records_size();
      const Packet<wire::LogRecords> records = carry(std::move(*sent));
      auto frame = records.payloads.begin();
      for (const wire::LogRecord& record : records.header.records()) {
        if (record.frames() > records.payloads.end() - frame) fail("frames are missing");
        backup_.log().append({record, {frame, frame + record.frames()}});
        frame += record.frames();
      }
      while (backup_.work(kServerSliceElements)) continue;
      primary_.log().on_applied(1, count);
      primary_.work(kServerSliceElements);
    }
  }

  std::string_view input_;
  Shard primary_;
  Shard backup_;
  std::array<Client, 2> clients_;
  bool has_backup_ = false;
  bool damaged_ = false;
};

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  const std::string input(data, data + size);
  test::TableConversation conversation(input, size % 2 == 0 ? wire::SYNC : wire::ASYNC);
  try {
    conversation.run();
  } catch (const Error&) {
    if (!conversation.is_damaged()) throw;
  }
  return 0;
}
