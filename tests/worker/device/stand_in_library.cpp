// Built twice: as a library with a name like cuDNN's, and as a module that needs it.

#ifdef STAND_IN_MODULE

#include "common/base/error_types.h"
#include "worker/device/gpu_module.h"

extern "C" const char* stand_in_greeting();

extern "C" const paceline::GpuModule paceline_gpu_module{
    paceline::GpuModule::kInterface,
    [](const paceline::GpuOptions&,
       const paceline::LibraryOpener&) -> std::vector<std::unique_ptr<paceline::Device>> {
      throw paceline::Error(stand_in_greeting());
    }};

#else

extern "C" const char* stand_in_greeting() { return "the stand-in library was found"; }

#endif
