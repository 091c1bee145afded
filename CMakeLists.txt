cmake_minimum_required(VERSION 3.22)
project(paceline VERSION 0.1.0 LANGUAGES C CXX)

option(PACELINE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PACELINE_WERROR "Treat warnings as errors" OFF)
set(PACELINE_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# Ninja starts them in this order, so the small ones come last and no core idles at the end.
foreach(folder proto common launcher scheduler worker/device worker/kvstore worker/data
               worker/train worker/nn worker/selftest server worker/pack worker/plan bench python)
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
