#pragma once

namespace paceline {

namespace wire {
class Account;
}

// Enters what this process has spent on encryption since the last call, if anything.
void account_for_encryption(wire::Account& account);

}  // namespace paceline
