paceline_library(device SOURCES operation.cpp PUBLIC paceline_common)
add_subdirectory(cpu)
add_subdirectory(paced)

set(PACELINE_CUDA AUTO CACHE STRING
    "Build the CUDA module: ON, OFF, or AUTO if its libraries are found and no sanitizer is on")
set(PACELINE_CUDA_MAJOR 13)
if(PACELINE_CUDA AND NOT (PACELINE_CUDA STREQUAL "AUTO" AND PACELINE_SANITIZE))
  add_subdirectory(cuda)
endif()

paceline_library(gpus
  SOURCES gpus.cpp library_folder.cpp nvidia_libraries.cpp
  PUBLIC paceline_device
  PRIVATE paceline_common ${CMAKE_DL_LIBS})
target_compile_definitions(paceline_gpus PRIVATE PACELINE_CUDA_MAJOR=${PACELINE_CUDA_MAJOR})
if(NOT TARGET paceline_cuda_module)
  file(REMOVE "${PROJECT_BINARY_DIR}/lib/libpaceline-cuda.so")
endif()
