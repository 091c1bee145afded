#include "launcher/plan/foreign_flags.h"

#include <string>

namespace paceline {
namespace {

void refuse_foreign_worker_counts(CommandLine& flags, const std::string& advice) {
  flags.refuse_all({"-np", "-c", "--num-proc", "--ntasks", "--num-processes", "--num-gpus",
                    "-npernode", "-pernode", "-ppn", "-perhost", "-N", "--ntasks-per-node",
                    "--slots-per-host", "--nodes", "--num-machines"},
                   advice);
}

void refuse_foreign_host_lists(CommandLine& flags, const std::string& advice) {
  flags.refuse_all({"--host", "--hosts", "--machinefile", "-f", "--nodelist", "-w"}, advice);
}

}  // namespace

void refuse_foreign_placement_flags(CommandLine& flags) {
  refuse_foreign_worker_counts(
      flags, "The nearest is -n, the number of workers in all, which the hosts share evenly.");
  refuse_foreign_host_lists(flags, "The nearest is -H, a file with one host on each line.");
  flags.refuse_all(
      {"--nproc-per-node", "--nnodes", "--node-rank", "--master-addr", "--master-port",
       "--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf",
       "--local-addr", "--module", "-m", "--no-python", "--role", "--redirects", "--tee"},
      "That is an option of torchrun, which paceline run takes. Here, give -n, -H for other hosts, "
      "and a whole command, such as python train.py.");
  flags.refuse("--log-dir", "The nearest is --out, under which logs/ has each member's output.");
  flags.refuse_all({"--ssh-port", "-p"}, "Write host:port in the host file.");
  flags.refuse_all({"--ssh-identity-file", "-i", "--launcher-exec", "--bootstrap-exec"},
                   "The nearest is --ssh-command, as in --ssh-command 'ssh -i KEY'.");
  flags.refuse_all({"--mpi", "--gloo", "--jsrun", "--bootstrap", "--cluster"},
                   "The nearest is --launcher.");
  flags.refuse("--host-discovery-script", "Give --min-workers, and add workers with --join.");
  flags.refuse_all({"--max-np", "--max-num-proc"},
                   "A job with --min-workers takes as many as you add with --join.");
}

void refuse_placement_flags_of_launch(CommandLine& flags) {
  const std::string counts = "Give --nproc-per-node and --nnodes.";
  const std::string hosts = "Run this command once on each node, or use paceline launch.";
  flags.refuse_all({"-n", "--num-workers"}, counts);
  refuse_foreign_worker_counts(flags, counts);
  flags.refuse_all({"-H", "--hostfile", "--launcher", "--ssh-command", "--sync-dst-dir", "--join"},
                   hosts);
  refuse_foreign_host_lists(flags, hosts);
}

void refuse_foreign_job_flags(CommandLine& flags) {
  flags.refuse_all(
      {"-x", "-genv", "-genvlist", "-envlist", "-genvall", "-envall", "--export"},
      "The nearest is --env NAME=value, or --env NAME for the value that it has here.");
  flags.refuse_all(
      {"--bind-to", "--map-by", "--rank-by", "--cpu-bind", "--oversubscribe", "--allow-run-as-root",
       "--report-bindings", "--use-hwthread-cpus"},
      "Leave it out: workers are not bound to cores, and run in any number as any user.");
  flags.refuse_all({"--mca", "--gmca", "--mpi-args"},
                   "No values pass through MPI. To choose a network, give --interface.");
  flags.refuse_all({"--host-ip", "--network-interface", "--network-interfaces", "-iface"},
                   "The nearest is --interface.");
  flags.refuse_all({"-wdir", "-wd", "--chdir"},
                   "Workers run in this directory, so cd there first.");
  flags.refuse_all(
      {"--tag-output", "--prepend-rank", "--label", "-l", "--output-filename", "--verbose",
       "--log-level"},
      "Each member's lines are labelled, and kept in logs/ of the run directory, --out.");
  flags.refuse_all({"--min-np", "--min-num-proc"}, "The nearest is --min-workers.");
  flags.refuse("--elastic-timeout", "The nearest is --rejoin-timeout.");
  flags.refuse_all({"--reset-limit", "--local-num-attempt"}, "The nearest is --max-restarts.");
  flags.refuse_all({"--timeline-filename", "--timeline-mark-cycles"}, "The nearest is --trace.");
  flags.refuse_all({"--fp16", "--bf16", "--fp16-allreduce", "--mixed-precision"},
                   "To send 16-bit values, give --wire-dtype. Options of your command go after its "
                   "name.");
  flags.refuse_all({"--gpus", "--gpus-per-node", "--gpus-per-task", "--gpu-ids"},
                   "Workers share their host's GPUs: its slots= in a host file, or those of "
                   "CUDA_VISIBLE_DEVICES. Options of your command go after its name.");
  flags.refuse_all(
      {"--fusion-threshold-mb", "--cycle-time-ms", "--cache-capacity", "--autotune",
       "--hierarchical-allreduce"},
      "Leave it out: messages are sized for the link, and a host's workers sum first.");
  flags.refuse("--check-build", "The nearest is paceline doctor.");
  flags.refuse("--p3", "Chunks always travel by priority.");
  flags.refuse("--no-auth", "The launcher makes a secret and delivers it by itself.");
}

}  // namespace paceline
