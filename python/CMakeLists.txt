# The package `paceline`. The build leaves one that can be imported in python/ of the build folder.

if(NOT PACELINE_PYTHON_FOUND)
  return()
endif()

set(package "${CMAKE_CURRENT_BINARY_DIR}/paceline")
Python_add_library(paceline_native MODULE WITH_SOABI)
# It only passes calls on, and pybind11 is slow to optimise. GCC would warn that our types are more
# visible than pybind11's, but the linker hides them all.
paceline_sources(paceline_native 1 native)
target_compile_options(paceline_native PRIVATE -Wno-attributes)
# Python.h must come before the standard headers.
set_target_properties(paceline_native PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_include_directories(paceline_native SYSTEM PRIVATE "${PACELINE_DLPACK_INCLUDE}")
target_link_libraries(paceline_native PRIVATE
  pybind11::headers paceline_kvstore paceline_gpus paceline_common)
# Other modules in the process have their own protobuf and fmt, whose templates must not meet ours.
target_link_options(paceline_native PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map,--as-needed")
set_target_properties(paceline_native PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY "${package}")

# Links, so that an edit needs no build. bin/ and lib/ lie where a wheel has them.
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/paceline" paceline/*)
list(REMOVE_ITEM entries __pycache__)
file(MAKE_DIRECTORY "${package}")
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/paceline/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()
foreach(folder bin lib)
  file(CREATE_LINK "../../${folder}" "${package}/${folder}" SYMBOLIC)
endforeach()

# The module is for this interpreter, so the tests must use it too.
set(PACELINE_TEST_PYTHON "${Python_EXECUTABLE}" PARENT_SCOPE)

add_custom_target(paceline_python)
add_dependencies(paceline_python paceline_native)
