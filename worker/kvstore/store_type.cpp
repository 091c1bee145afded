#include "worker/kvstore/store_type.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/base/text.h"

namespace paceline {
namespace {

// Rank 0 cannot be told from a shell of `srun --pty`, but the others' failure is the command's.
void refuse_one_of_several_copies() {
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const std::string rank = environment_variable(variable);
    if (rank.empty() || rank == "0") continue;
    fail<UsageError>(
        "mpirun or srun has started this program several times ({} is {}), and each copy would "
        "train alone.\n"
        "  For one job, use paceline launch --launcher mpi, or slurm, in its place. For separate "
        "runs, name the store's type: --kv-store device, or create(\"device\") in a program.",
        variable, rank);
  }
}

}  // namespace

StoreType StoreType::parse(std::string_view name) {
  constexpr std::array kSpellings{"local",
                                  "local_update_cpu",
                                  "local_allreduce_cpu",
                                  "device",
                                  "local_allreduce_device",
                                  "nccl",
                                  "dist",
                                  "dist_sync",
                                  "dist_device",
                                  "dist_device_sync",
                                  "dist_sync_device",
                                  "dist_async",
                                  "dist_device_async",
                                  "dist_async_device"};
  const std::string lower = lower_case(std::string(name));
  if (std::ranges::find(kSpellings, lower) == kSpellings.end()) {
    fail<UsageError>(
        "unknown store type '{}'. Choose local, device, nccl, dist_sync, dist_device_sync, "
        "dist_async or dist_device_async.",
        name);
  }
  const auto has = [&](const char* word) { return lower.find(word) != std::string::npos; };
  return {lower, has("dist"), has("async"), has("device") || has("nccl")};
}

StoreType StoreType::choose(std::string_view name, const MemberConfig& member) {
  const bool in_job = !member.scheduler_host.empty();
  const char* fallback = in_job ? "dist_device_sync" : "device";
  if (name.empty() && !in_job) refuse_one_of_several_copies();
  StoreType type = parse(name.empty() ? fallback : name);
  if (type.distributed && !in_job) {
    fail<UsageError>(
        "a {} store needs a scheduler and servers. Start this program with paceline launch, or set "
        "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT.",
        type.name);
  }
  if (!type.distributed && in_job && member.workers > 1) {
    fail<UsageError>(
        "with a {} store each of the {} workers would train alone. Use dist_device_sync.",
        type.name, member.workers);
  }
  return type;
}

}  // namespace paceline
