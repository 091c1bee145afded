// Seals what Paceline sends through a script's own process group, with the job's secret.

#include <array>
#include <cstring>

#include "common/net/frame_cipher.h"
#include "common/program/member_config.h"
#include "python/native/arguments.h"
#include "python/native/bindings.h"

namespace paceline::python {
namespace {

// A box is its contents, a tag, and then a salt, which gives it a key of its own and begins with
// the cipher.
class Sealer {
 public:
  static constexpr std::size_t kSaltBytes = 32;
  static constexpr std::size_t kExtraBytes = kTagBytes + kSaltBytes;

  Sealer() : secret_(MemberConfig::from_environment().secret) {
    if (secret_.empty()) fail("this worker has no secret");
  }

  void seal(const std::string& purpose, py::handle box) const {
    Arguments arguments;
    const std::span<std::byte> bytes = read_box(arguments, box);
    const py::gil_scoped_release others_may_run;
    std::string salt = random_bytes(kSaltBytes);
    salt.front() = static_cast<char>(preferred_cipher());
    std::memcpy(bytes.last(kSaltBytes).data(), salt.data(), kSaltBytes);
    const std::array parts{FrameCipher::Part(bytes.first(bytes.size() - kExtraBytes))};
    cipher_for(purpose, salt).seal({}, parts, bytes.first(bytes.size() - kSaltBytes));
  }

  bool open(const std::string& purpose, py::handle box) const {
    Arguments arguments;
    const std::span<std::byte> bytes = read_box(arguments, box);
    const py::gil_scoped_release others_may_run;
    const std::string salt(reinterpret_cast<const char*>(bytes.last(kSaltBytes).data()),
                           kSaltBytes);
    return cipher_for(purpose, salt).open({}, bytes.first(bytes.size() - kSaltBytes));
  }

 private:
  static std::span<std::byte> read_box(Arguments& arguments, py::handle box) {
    const std::span<std::byte> bytes = arguments.read_bytes(box, "a box", Access::kWrite);
    invariant(bytes.size() >= kExtraBytes, "a box has no room for its seal");
    return bytes;
  }

  FrameCipher cipher_for(const std::string& purpose, const std::string& salt) const {
    return {
        salt.front() == static_cast<char>(Cipher::kAesGcm) ? Cipher::kAesGcm : Cipher::kChaChaPoly,
        keyed_digest(secret_, "box " + salt + purpose)};
  }

  std::string secret_;
};

}  // namespace

void bind_sealer(py::module_& module) {
  py::class_<Sealer> sealer(module, "Sealer", py::module_local());
  sealer.def(py::init()).def("seal", &Sealer::seal).def("open", &Sealer::open);
  sealer.attr("EXTRA_BYTES") = Sealer::kExtraBytes;
}

}  // namespace paceline::python
