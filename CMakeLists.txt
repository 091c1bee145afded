cmake_minimum_required(VERSION 3.22)
project(paceline VERSION 0.1.0 LANGUAGES C CXX)

option(PACELINE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PACELINE_WERROR "Treat warnings as errors" OFF)
set(PACELINE_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

foreach(folder proto common server scheduler worker/device worker/kvstore
               worker/nn worker/data worker/train worker/pack worker/plan
               worker/selftest launcher bench python)
  add_subdirectory(${folder})
endforeach()

include(cmake/library.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
  include(cmake/deb.cmake)
endif()

if(PACELINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
