#include "common/link/encryption_account.h"

#include <atomic>

#include "common/files/host_resources.h"
#include "common/net/frame_cipher.h"
#include "proto/accounts.pb.h"

namespace paceline {

void account_for_encryption(wire::Account& account) {
  static const int cores = available_cores();
  static std::atomic<double> entered = 0;
  const double total = encryption_time().count();
  const double working = total - entered.exchange(total);
  if (working <= 0) return;
  wire::EncryptionAccount& encryption = *account.mutable_encryption();
  encryption.set_working(working);
  encryption.set_cores(cores);
  encryption.set_outdated(openssl_is_outdated());
}

}  // namespace paceline
