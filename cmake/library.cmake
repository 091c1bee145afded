# paceline::kvstore: the store as one shared library, whose users need none of our dependencies.

# Users include these as <paceline/NAME>. What they include is installed with them.
set(PACELINE_PUBLIC_HEADERS worker/kvstore/kvstore.h worker/device/gpus.h common/program/program.h)

set(parts paceline_common paceline_device paceline_gpus paceline_kvstore)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(paceline_shared SHARED ${objects})
add_library(paceline::kvstore ALIAS paceline_shared)
target_link_libraries(paceline_shared PRIVATE "$<BUILD_INTERFACE:${parts}>")
target_compile_features(paceline_shared PUBLIC cxx_std_20)
target_link_options(paceline_shared PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/library.map,--as-needed")
if(NOT PACELINE_SANITIZE)
  target_link_options(paceline_shared PRIVATE "LINKER:--no-undefined")
endif()
set_target_properties(paceline_shared PROPERTIES
  OUTPUT_NAME paceline
  EXPORT_NAME kvstore
  LINKER_LANGUAGE CXX
  LINK_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/library.map"
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# With add_subdirectory, the same names lead to the sources.
foreach(header IN LISTS PACELINE_PUBLIC_HEADERS)
  cmake_path(GET header FILENAME name)
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/include/paceline/${name}"
       CONTENT "#include \"${header}\"\n")
endforeach()
target_include_directories(paceline_shared INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include;${PROJECT_SOURCE_DIR}>"
  $<INSTALL_INTERFACE:include>)
