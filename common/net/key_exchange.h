#pragma once

// The first two messages on an encrypted connection: the dialler's offer, and the listener's
// answer. Each has a public key that is used once, and proves the secret. Touches no socket.

#include <optional>
#include <string>
#include <string_view>

#include "common/net/frame_cipher.h"
#include "common/net/protection.h"

namespace paceline {

// What one end says of itself.
struct ConnectionEnd {
  // If it sees the connection stay on its host, a name for it that is equal only at the other end
  // of that same connection. Otherwise "".
  std::string local_name;
  Cipher cipher = connection_cipher();
};

// Of one end.
struct ConnectionKeys {
  Cipher cipher = Cipher::kAesGcm;
  bool stays_on_host = false;
  Digest sending{};
  Digest receiving{};
};

// The dialler's part.
class KeyOffer {
 public:
  KeyOffer(Protection protection, const ConnectionEnd& own);

  const std::string& message() const { return message_; }

  // Nothing unless `answer` is the listener's, to this very offer.
  std::optional<ConnectionKeys> settle(std::string_view answer) const;

 private:
  Protection protection_;
  bool may_stay_on_host_;
  KeyPair keys_;
  std::string message_;
};

struct KeyAnswer {
  std::string message;
  ConnectionKeys keys;
};

// The listener's part. Nothing unless `offer` proves the secret. An offer that was overheard gets
// an answer too, whose keys nobody else can work out.
std::optional<KeyAnswer> answer_offer(const Protection& protection, const ConnectionEnd& own,
                                      std::string_view offer);

}  // namespace paceline
