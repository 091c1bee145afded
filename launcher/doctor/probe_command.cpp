#include "launcher/doctor/probe_command.h"

#include <functional>
#include <future>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "common/net/interfaces.h"
#include "common/program/member_config.h"
#include "common/program/output_queue.h"
#include "common/program/secret.h"
#include "launcher/agent/agent_line.h"
#include "launcher/doctor/decode_probe.h"
#include "launcher/doctor/link_probe.h"
#include "launcher/process/child.h"
#include "proto/doctor.pb.h"

namespace paceline {
namespace {

using ProbeAddresses = google::protobuf::RepeatedPtrField<wire::ProbeAddress>;

// One problem does not hide the next.
void check(wire::ProbeResult& result, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    result.add_problems(error.what());
  }
}

std::vector<Endpoint> endpoints_of(const ProbeAddresses& addresses) {
  std::vector<Endpoint> all;
  for (const wire::ProbeAddress& address : addresses)
    all.push_back({address.host(), static_cast<std::uint16_t>(address.port())});
  return all;
}

// Takes the ports that the job's members would.
void open_ports(const wire::ProbeRequest::Inspect& task, std::vector<FileDescriptor>& listeners) {
  const std::string address = task.address().empty()
                                  ? local_address_towards({task.scheduler(), kDefaultSchedulerPort})
                                  : task.address();
  try {
    while (listeners.size() < task.ports()) {
      listeners.push_back(listen_within({address, static_cast<std::uint16_t>(task.first_port())},
                                        static_cast<std::uint16_t>(task.last_port())));
    }
  } catch (const Error& error) {
    fail("{}\n  End what uses those ports, or choose others with --port.", error.what());
  }
}

std::vector<FileDescriptor> inspect(const wire::ProbeRequest::Inspect& task,
                                    wire::ProbeResult& result) {
  result.set_machine(machine_identity());
  result.set_memory_bytes(available_memory());
  if (!task.program().empty()) check(result, [&] { find_program(task.program()); });
  for (const std::string& file : task.files()) {
    check(result, [&] {
      if (::access(file.c_str(), R_OK) != 0) fail_errno("cannot read {}", file);
    });
  }
  std::vector<FileDescriptor> listeners;
  check(result, [&] { open_ports(task, listeners); });
  for (const FileDescriptor& listener : listeners) {
    const Endpoint bound = bound_endpoint(listener);
    wire::ProbeAddress& address = *result.add_listening();
    address.set_host(bound.host);
    address.set_port(bound.port);
  }
  return listeners;
}

// All at once, so that many closed ports take no longer than one.
void reach(const wire::ProbeRequest::Reach& task, const LinkProbe& link,
           wire::ProbeResult& result) {
  std::vector<std::future<Seconds>> trips;
  for (const Endpoint& target : endpoints_of(task.targets()))
    trips.push_back(
        std::async(std::launch::async, [&link, target] { return link.round_trip(target); }));
  for (std::future<Seconds>& trip : trips) {
    wire::ProbeResult::Contact& contact = *result.add_contacts();
    try {
      contact.set_round_trip_seconds(trip.get().count());
    } catch (const Error& error) {
      contact.set_error(error.what());
    }
  }
}

}  // namespace

int probe_command() {
  const std::optional<std::string> bytes = from_base64(environment_variable(kProbeVariable));
  wire::ProbeRequest request;
  if (!bytes || !request.ParseFromString(*bytes) ||
      request.task_case() == wire::ProbeRequest::TASK_NOT_SET)
    fail<UsageError>("the probe is for paceline doctor, which starts it");
  const LinkProbe link{request.token(), Seconds(request.timeout_seconds())};
  const Seconds length(request.seconds());
  wire::ProbeResult result;
  std::vector<FileDescriptor> listeners;
  check(result, [&] {
    if (request.has_inspect()) {
      listeners = inspect(request.inspect(), result);
    } else if (request.has_reach()) {
      reach(request.reach(), link, result);
    } else if (request.has_load()) {
      const std::vector<Endpoint> peers = endpoints_of(request.load().peers());
      result.set_sent_bytes_per_second(link.rate(LinkProbe::Direction::kSend, peers, length));
      result.set_received_bytes_per_second(
          link.rate(LinkProbe::Direction::kReceive, peers, length));
    } else {
      const auto& command = request.decode().command();
      const DecodeRate rate = time_decoding({command.begin(), command.end()}, length);
      result.set_images_per_second(rate.images_per_second);
      result.set_data(rate.data);
    }
  });
  result.set_cores(available_cores());
  write_fully(STDOUT_FILENO, to_agent_line(result.SerializeAsString()));
  if (!listeners.empty()) link.serve(listeners);
  return 0;
}

}  // namespace paceline
