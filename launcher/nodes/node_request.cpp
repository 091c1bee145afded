#include "launcher/nodes/node_request.h"

#include "common/base/version.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

using WireSettings = google::protobuf::RepeatedPtrField<wire::NodeRequest::Setting>;

void add_settings(WireSettings& settings, const Variables& variables) {
  for (const auto& [name, value] : variables) {
    wire::NodeRequest::Setting& setting = *settings.Add();
    setting.set_name(name);
    setting.set_value(value);
  }
}

Variables variables_in(const WireSettings& settings) {
  Variables variables;
  for (const auto& setting : settings) variables[setting.name()] = setting.value();
  return variables;
}

}  // namespace

wire::NodeRequest request_of(const RunConfig& config) {
  const Node& node = config.node;
  wire::NodeRequest request;
  request.set_build(build_name());
  request.set_token(make_secret());
  request.set_run_id(config.run_id.empty() ? "none" : config.run_id);
  add_settings(*request.mutable_options(), config.job_options);
  request.set_rank(static_cast<std::uint32_t>(config.node_rank));
  request.set_any_rank(config.any_rank);
  request.set_name(node.name);
  request.set_address(node.address);
  request.set_workers(static_cast<std::uint32_t>(node.workers));
  request.mutable_command()->Add(node.command.begin(), node.command.end());
  add_settings(*request.mutable_variables(), node.variables);
  add_settings(*request.mutable_environment(), node.environment);
  request.mutable_hidden_streams()->Add(node.hidden_streams.begin(), node.hidden_streams.end());
  return request;
}

Node node_in(const wire::NodeRequest& request) {
  return {.name = request.name(),
          .address = request.address(),
          .workers = static_cast<int>(request.workers()),
          .command = {request.command().begin(), request.command().end()},
          .variables = variables_in(request.variables()),
          .environment = variables_in(request.environment()),
          .hidden_streams = {request.hidden_streams().begin(), request.hidden_streams().end()}};
}

}  // namespace paceline
