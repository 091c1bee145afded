#include "launcher/remote/ssh.h"

#include <fstream>

#include "launcher/process/watched_child.h"
#include "tests/launcher/random_text.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline {
namespace {

TEST_CASE("quoted words come back from a shell as they were") {
  const std::string shell = GENERATE("sh", "tcsh");
  std::filesystem::path path;
  try {
    path = find_program(shell);
  } catch (const std::exception&) {
    SKIP_TEST("it needs tcsh");
  }
  Random random(2);
  std::vector<std::string> words{"printf", "<%s>"};
  std::string expected;
  for (int count = 0; count < 100; ++count) {
    expected += "<" + words.emplace_back(random_text(random, "a '\"\\$`!*?~;&|<>(){}#=%\t")) + ">";
  }
  CHECK(output_of({path, {"-fc", join_for_shell(words)}}, Seconds(60)) == expected);
}

TEST_CASE("an ssh configuration that is meant for logging in still lets a command run") {
  const test::TempDir folder;
  std::ofstream(folder / "config")
      << "IgnoreUnknown UseKeychain\nUseKeychain yes\nRemoteCommand tmux attach\nRequestTTY force\n"
         "SessionType none\nStdinNull yes\nForkAfterAuthentication yes\nPermitLocalCommand yes\n"
         "ExitOnForwardFailure yes\nControlMaster auto\nUser me\n";
  // With -G, ssh prints its settings and connects to nobody.
  Command ssh = ssh_command_for({"127.0.0.2"},
                                {.ssh_command = {"ssh", "-G", "-F", folder / "config"}}, {"true"});
  try {
    ssh.program = find_program("ssh");
  } catch (const std::exception&) {
    SKIP_TEST("it needs ssh");
  }
  const std::string settings = output_of(ssh, Seconds(60));
  CHECK_THAT(settings, Says("user me") && Says("requesttty false") && !Says("tmux"));
  for (const char* harmful :
       {"sessiontype none", "stdinnull yes", "forkafterauthentication yes",
        "permitlocalcommand yes", "exitonforwardfailure yes", "controlmaster auto"}) {
    CHECK_THAT(settings, !Says(harmful));
  }
}

}  // namespace
}  // namespace paceline
