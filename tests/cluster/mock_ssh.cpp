#include "tests/cluster/mock_ssh.h"

#include <fmt/core.h>

#include <fstream>

namespace paceline::test {

std::filesystem::path write_script(const std::filesystem::path& path, const std::string& body) {
  std::ofstream(path) << "#!/bin/sh\n" << body << "\n";
  std::filesystem::permissions(path, std::filesystem::perms::owner_all);
  return path;
}

MockCluster::MockCluster(const std::string& hosts, const std::string& before) {
  std::ofstream(folder() / "hosts") << hosts;
  write_script(folder() / "ssh", R"sh(
cd "$(dirname "$0")"
printf '%s\n' "$*" >> calls
while :; do case $1 in -T) shift ;; -*) shift 2 ;; *) break ;; esac; done
host=${1#*@} shell=sh
shift
)sh" + before + R"sh(
case $1 in *rsync*) ;; *) printf 'Welcome, with no newline' ;; esac
exec env -i PATH=/usr/bin:/bin HOME="$PWD" $(env | grep SAN_OPTIONS=) $more "$shell" -c "$*")sh");
}

std::map<std::string, std::string> mpi_variables(const std::filesystem::path& folder) {
  return {{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
          {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
          {"OMPI_MCA_oob_tcp_if_include", "lo"},
          {"TMPDIR", folder.string()}};
}

std::string ssh_options(const std::filesystem::path& folder, const std::string& more) {
  return fmt::format("-H {0}/hosts --ssh-command {0}/ssh {1}", folder.string(), more);
}

}  // namespace paceline::test
