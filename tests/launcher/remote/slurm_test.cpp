#include "launcher/remote/slurm.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("Slurm's counts expand to one for each node") {
  CHECK(parse_slurm_counts("72(x2),36") == std::vector{72, 72, 36});
  CHECK(parse_slurm_counts("").empty());
  CHECK_THROWS_WITH(parse_slurm_counts("8(x"), Says("SLURM_JOB_CPUS_PER_NODE"));
}

TEST_CASE("the devices that Slurm grants each node are read from its account of the job") {
  CHECK(parse_slurm_grants(R"(JobId=7 JobName=train
   NumNodes=6 NumCPUs=12 NumTasks=6 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   JOB_GRES=gpu:a100:15
     Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=gpu:a100:4(IDX:0-3)
     Nodes=n3 CPU_IDs=0,4 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:h100:1(IDX:3),nic:1(IDX:0),bw(CNT:4G)
     Nodes=n4 CPU_IDs=6-7 Mem=0 GRES=gpu:a100:4(IDX:4-7)
     Nodes=n5 CPU_IDs=0-1 Mem=0 GRES=
     Nodes=n6 CPU_IDs=0-1 Mem=0 GRES=gpu:1(IDX:0)
)") == std::vector<SlurmGrant>{{"n6", {"--gpus=1"}, 1},
                               {"n3", {"--gpus=3", "--gres=nic:1"}, 3},
                               {"n[1-2],n4", {"--gpus=4"}, 4}});
  CHECK(parse_slurm_grants("  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:2(IDX:0-1)\n") ==
        std::vector<SlurmGrant>{{"n[1-2]", {"--gres=gpu:2"}, 2}});
}

TEST_CASE("an agent's step asks for all of its node's grant and inherits no request for GPUs") {
  const Command srun = srun_for({.name = "n3", .cores = 16, .device_request = {"--gres=gpu:2"}});
  for (const char* option : {"--nodelist=n3", "--cpus-per-task=16", "--gres=gpu:2"})
    CHECK(std::ranges::count(srun.arguments, option) == 1);
  for (const char* option : {"GPUS", "GPUS_PER_TASK", "GPUS_PER_NODE", "NTASKS_PER_GPU"})
    CHECK(srun.unset.contains(std::string("SLURM_") + option));
  CHECK(srun_for({.name = "n5"}).arguments.size() == srun.arguments.size() - 2);
}

TEST_CASE("a worker under Slurm is told its own rank and not its agent's") {
  const Variables task = slurm_task_variables(
      {{"RANK", "5"}, {"LOCAL_RANK", "1"}, {"GROUP_RANK", "2"}, {"WORLD_SIZE", "6"}});
  CHECK(task.at("SLURM_PROCID") == "5");
  CHECK(task.at("SLURM_LOCALID") == "1");
  CHECK(task.at("SLURM_NODEID") == "2");
  CHECK(task.at("SLURM_NTASKS") == "6");
}

}  // namespace
}  // namespace paceline
