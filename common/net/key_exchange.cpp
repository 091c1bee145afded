#include "common/net/key_exchange.h"

#include <fmt/core.h>

#include <cstring>
#include <type_traits>
#include <utility>

namespace paceline {
namespace {

// Neither an envelope nor a sealed frame begins with this byte.
constexpr char kExchangeMark = '\x17';

// An offer or an answer, as it travels, before its proof.
struct KeyTerms {
  char mark = kExchangeMark;
  Cipher cipher = Cipher::kAesGcm;  // that the dialler prefers, or that the listener has chosen
  std::uint8_t stays_on_host = 0;   // likewise, as the dialler sees it or as both do
  Digest local_name{};              // in an offer
  Digest public_key{};
};
static_assert(std::has_unique_object_representations_v<KeyTerms>);

// `purpose` keeps an offer from passing for an answer, and one direction's key from the other's.
Digest digest_for(const Protection& protection, std::string_view purpose, std::string_view text) {
  // Without a secret, a name would prove nothing.
  const std::string name = protection.secret.empty() ? "" : protection.listener;
  return keyed_digest(protection.secret,
                      fmt::format("{} at {}: {}{}", purpose, name.size(), name, text));
}

// The proof covers `earlier` messages too.
std::string write_terms(const Protection& protection, std::string_view purpose,
                        const std::string& earlier, const KeyTerms& terms) {
  std::string message(reinterpret_cast<const char*>(&terms), sizeof(terms));
  message += bytes_of(digest_for(protection, purpose, earlier + message));
  return message;
}

std::optional<KeyTerms> read_terms(const Protection& protection, std::string_view purpose,
                                   std::string earlier, std::string_view message) {
  if (message.size() != sizeof(KeyTerms) + sizeof(Digest)) return std::nullopt;
  earlier += message.substr(0, sizeof(KeyTerms));
  if (!same_digest(digest_for(protection, purpose, earlier), message.substr(sizeof(KeyTerms)))) {
    return std::nullopt;
  }
  KeyTerms terms;
  std::memcpy(&terms, message.data(), sizeof(terms));
  if (terms.mark != kExchangeMark || terms.cipher > Cipher::kAesOcb) return std::nullopt;
  return terms;
}

// The slower end decides.
Cipher choose_cipher(Cipher one, Cipher other) {
  if (one == Cipher::kChaChaPoly || other == Cipher::kChaChaPoly) return Cipher::kChaChaPoly;
  return one == other ? one : Cipher::kAesOcb;
}

// The dialler's.
ConnectionKeys derive_keys(const Protection& protection, const KeyTerms& settled,
                           std::string_view offer, std::string_view answer, const Digest& shared) {
  const std::string text = fmt::format("{}{}{}", offer, answer, bytes_of(shared));
  return {settled.cipher, settled.stays_on_host != 0, digest_for(protection, "inward key", text),
          digest_for(protection, "outward key", text)};
}

}  // namespace

KeyOffer::KeyOffer(Protection protection, const ConnectionEnd& own)
    : protection_(std::move(protection)),
      may_stay_on_host_(!own.local_name.empty()),
      keys_(KeyPair::random()),
      message_(write_terms(protection_, "offer", "",
                           {.cipher = own.cipher,
                            .stays_on_host = may_stay_on_host_,
                            .local_name = digest_for(protection_, "name", own.local_name),
                            .public_key = keys_.public_key})) {}

std::optional<ConnectionKeys> KeyOffer::settle(std::string_view answer) const {
  const std::optional<KeyTerms> terms = read_terms(protection_, "answer", message_, answer);
  if (!terms || (terms->stays_on_host != 0 && !may_stay_on_host_)) return std::nullopt;
  const std::optional<Digest> shared = keys_.agree_with(terms->public_key);
  if (!shared) return std::nullopt;
  return derive_keys(protection_, *terms, message_, answer, *shared);
}

std::optional<KeyAnswer> answer_offer(const Protection& protection, const ConnectionEnd& own,
                                      std::string_view offer) {
  const std::optional<KeyTerms> offered = read_terms(protection, "offer", "", offer);
  if (!offered) return std::nullopt;
  const KeyPair keys = KeyPair::random();
  const std::optional<Digest> shared = keys.agree_with(offered->public_key);
  if (!shared) return std::nullopt;
  const KeyTerms terms{
      .cipher = choose_cipher(offered->cipher, own.cipher),
      .stays_on_host = offered->stays_on_host != 0 && !own.local_name.empty() &&
                       offered->local_name == digest_for(protection, "name", own.local_name),
      .public_key = keys.public_key};
  KeyAnswer answer{write_terms(protection, "answer", std::string(offer), terms)};
  answer.keys = derive_keys(protection, terms, offer, answer.message, *shared);
  std::swap(answer.keys.sending, answer.keys.receiving);
  return answer;
}

}  // namespace paceline
