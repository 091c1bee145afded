#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/program/job_news.h"
#include "common/protocol/packet.h"
#include "scheduler/job/roster.h"

namespace paceline {

// What a job learns, for its checkpoints and its record. Pointers hold until its next input.
namespace job_event {

struct Started {
  const Roster* roster;
};
// All workers are at a barrier. This is the message of the lowest rank.
struct Agreed {
  wire::Barrier barrier;
};
// A report, an account, or a part of a checkpoint or of the model.
struct Received {
  const Member* from;
  Packet<wire::ToScheduler> packet;
  int shard = 0;  // that a server speaks for, in a checkpoint, weights, rows or a shard's report
};
// A worker's program is done.
struct Left {
  int rank;
};
// The job goes on without a worker that took part. Its rank may go to a joiner.
struct Lost {
  Member worker;
};
// A joiner takes part from now on. Regrouped follows.
struct Entered {
  const Member* worker;
  std::uint64_t checkpoints_taken;
};
// The workers get their terms, which need not differ from the last.
struct Regrouped {
  std::uint64_t checkpoints_taken;
};
// A shard has begun a new epoch, most often on another server. What its last primary was sending
// the scheduler will not be finished.
struct ShardMoved {
  int shard;
  bool failover;  // because that server was lost or is leaving
};
// A server has come to the running job, at the rank of one that has gone.
struct ServerEntered {
  const Member* server;
};
// A line for the user, about members that come and go.
struct Announced {
  std::string line;
};
// Once a second while no step ends or a worker is awaited, and once more, with no speed, after
// that.
struct Slowed {
  struct Awaited {
    int rank;
    std::string host;
    Seconds length;
  };
  std::optional<double> samples_per_second;
  std::vector<Awaited> awaited;  // the longest first
};

using Any = std::variant<Started, Agreed, Received, Left, Lost, Entered, Regrouped, ShardMoved,
                         ServerEntered, Announced, Slowed>;

}  // namespace job_event

struct Order {
  std::string peer;
  wire::ToMember message;
  std::vector<Payload> payloads;
};

// All that a job wants done. The caller does it in the order of the fields, so that the log and the
// launcher know of a cause before any member acts on it.
struct Effects {
  std::vector<job_event::Any> events;
  std::vector<JobNews> news;         // for the launcher
  std::vector<std::string> notices;  // of members that were refused, and messages that were dropped
  std::vector<Order> orders;

  bool empty() const { return events.empty() && news.empty() && notices.empty() && orders.empty(); }
};

// Where the parts of a job collect its effects.
struct Outbox : Effects {
  wire::Stamp stamp;  // for the next order

  // A new order to fill in, before the next is made.
  wire::ToMember& to(const std::string& peer) {
    wire::ToMember& message = orders.emplace_back(Order{.peer = peer}).message;
    *message.mutable_stamp() = stamp;
    return message;
  }

  void announce(std::string line) { events.emplace_back(job_event::Announced{std::move(line)}); }

  // The first line follows `heading`. The others are indented, so none passes for a new message.
  void announce_lines(const std::string& heading, const std::string& text) {
    std::istringstream lines(text);
    std::string line;
    std::getline(lines, line);
    announce(heading + line);
    while (std::getline(lines, line)) announce(line.starts_with(' ') ? line : "  " + line);
  }

  void tell_launcher_of(const Member& member, JobNews::Kind kind, int signal = 0) {
    news.push_back({kind,
                    {{member.is_worker(), member.rank}},
                    signal,
                    static_cast<int>(member.join.process())});
  }
};

}  // namespace paceline
