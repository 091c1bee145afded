#pragma once

#include <array>
#include <csetjmp>
#include <cstdio>
#include <new>
// These need <cstdio>, and jerror.h needs the configuration that jpeglib.h brings.
#include <jpeglib.h>
// Hence this order.
#include <jerror.h>

namespace paceline {

// libjpeg reports a failure through a callback that must not return.
struct JpegFailure {
  jpeg_error_mgr errors{};
  std::jmp_buf jump{};
  std::array<char, JMSG_LENGTH_MAX> message{};

  static JpegFailure& of(j_common_ptr info) {
    return *static_cast<JpegFailure*>(info->client_data);
  }

  [[noreturn]] static void raise(j_common_ptr info) {
    info->err->format_message(info, of(info).message.data());
    std::longjmp(of(info).jump, 1);
  }

  template <typename Info>
  void watch(Info& info) {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = raise;
  }

  // Runs calls into libjpeg, and returns whether they succeeded. A failure jumps out of them, so
  // they hold nothing with a destructor.
  template <typename Calls>
  bool attempt(Calls calls) {
    errors.msg_code = JMSG_NOMESSAGE;
    if (setjmp(jump) != 0) {
      if (errors.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
      return false;
    }
    calls();
    return true;
  }
};

}  // namespace paceline
