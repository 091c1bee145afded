# The module that programs load for GPUs. It links the CUDA runtime statically, and opens cuDNN,
# cuBLAS and NCCL when they are needed.

find_package(CUDAToolkit 12 QUIET)
set(hints "${CUDAToolkit_LIBRARY_DIR}" ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_ROOT} $ENV{CUDNN_ROOT}
          "${CUDAToolkit_BIN_DIR}/.." ${CUDAToolkit_ROOT})
find_path(PACELINE_CUDNN_INCLUDE cudnn_graph.h HINTS ${hints} PATH_SUFFIXES include)
find_library(PACELINE_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${hints} PATH_SUFFIXES lib)
find_path(PACELINE_NCCL_INCLUDE nccl.h HINTS ${hints} ${NCCL_ROOT} PATH_SUFFIXES include)

if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas)
  set(missing "the CUDA toolkit, version 12 or later, with nvcc and cuBLAS (set CUDAToolkit_ROOT)")
elseif(NOT PACELINE_CUDNN_INCLUDE OR NOT PACELINE_CUDNN_LIBRARY)
  set(missing "cuDNN 9 (set CUDNN_ROOT)")
endif()
if(missing)
  if(NOT PACELINE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "PACELINE_CUDA is on, but this is missing: ${missing}")
  elseif(CUDAToolkit_FOUND)
    message(WARNING "Building without the GPU back end. It needs ${missing}.")
  endif()
  return()
endif()
set(PACELINE_CUDA_MAJOR ${CUDAToolkit_VERSION_MAJOR} PARENT_SCOPE)

# Code for sm_X0 runs on every sm_XY, and the driver compiles the PTX for later cards.
set(PACELINE_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. The last one also gets PTX")
set(architectures ${PACELINE_CUDA_ARCHITECTURES})
if(NOT architectures)
  set(architectures 75 80 90)
  if(CUDAToolkit_VERSION_MAJOR LESS 13)
    list(PREPEND architectures 61 70)
  endif()
endif()
list(GET architectures -1 newest)
set(nvcc_options -gencode=arch=compute_${newest},code=compute_${newest})
foreach(number IN LISTS architectures)
  list(APPEND nvcc_options -gencode=arch=compute_${number},code=sm_${number})
endforeach()
if(PACELINE_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()

# nvcc is called directly, because CMake before 3.25.2 cannot ask it for C++20.
add_custom_command(
  OUTPUT launch.o
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -O3
          --expt-relaxed-constexpr -Wno-deprecated-gpu-targets ${nvcc_options}
          -ccbin "${CMAKE_CXX_COMPILER}" -Xcompiler=-fPIC,-fvisibility=hidden
          "-I${PROJECT_SOURCE_DIR}" -MD -MF "${CMAKE_CURRENT_BINARY_DIR}/launch.d"
          -c "${CMAKE_CURRENT_SOURCE_DIR}/kernels/launch.cu" -o "${CMAKE_CURRENT_BINARY_DIR}/launch.o"
  DEPENDS kernels/launch.cu
  DEPFILE launch.d
  COMMENT "Compiling the CUDA kernels"
  VERBATIM)

# All but the kernels. Tests link it to a simulation of CUDA.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
list(REMOVE_ITEM sources module.cpp)
paceline_library(cuda_host
  SOURCES ${sources} convolution kernels libraries
  PUBLIC paceline_device
  PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(paceline_cuda_host SYSTEM
  PUBLIC ${CUDAToolkit_INCLUDE_DIRS} "${PACELINE_CUDNN_INCLUDE}")
if(PACELINE_NCCL_INCLUDE)
  target_include_directories(paceline_cuda_host SYSTEM PUBLIC "${PACELINE_NCCL_INCLUDE}")
  target_compile_definitions(paceline_cuda_host PUBLIC PACELINE_NCCL)
endif()

add_library(paceline_cuda_kernels STATIC "${CMAKE_CURRENT_BINARY_DIR}/launch.o")
set_target_properties(paceline_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(paceline_cuda_kernels PUBLIC CUDA::cudart_static)

add_library(paceline_cuda_module MODULE)
paceline_sources(paceline_cuda_module "" module.cpp)
target_link_libraries(paceline_cuda_module PRIVATE paceline_cuda_host paceline_cuda_kernels)
target_link_options(paceline_cuda_module PRIVATE
  "LINKER:--no-undefined,--as-needed"
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# The module looks for the libraries where they were when it was built, as if it had linked them.
cmake_path(GET PACELINE_CUDNN_LIBRARY PARENT_PATH cudnn_folder)
cmake_path(GET CUDA_cublas_LIBRARY PARENT_PATH cublas_folder)
set(folders "${cudnn_folder}" "${cublas_folder}")
list(REMOVE_DUPLICATES folders)
list(REMOVE_ITEM folders ${CMAKE_PLATFORM_IMPLICIT_LINK_DIRECTORIES})
set_property(TARGET paceline_cuda_module APPEND PROPERTY INSTALL_RPATH ${folders})
set_target_properties(paceline_cuda_module PROPERTIES
  OUTPUT_NAME paceline-cuda LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  BUILD_WITH_INSTALL_RPATH ON)
add_dependencies(paceline_programs paceline_cuda_module)
