# How our libraries and programs are made. Most of a build's time goes into other people's headers
# and into the optimiser. So a unity build, which ./run asks for, compiles each target as one unit
# over precompiled headers, and what seldom runs takes OPTIMIZE 1.

# GCC uses precompiled headers only under the options that made them: hence one set for each level
# of the optimiser, and -fPIC for programs too.
function(paceline_compile_options target level)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC ${PACELINE_WARNINGS})
  if(NOT level STREQUAL "")
    target_compile_options(${target} PRIVATE -O${level})
  endif()
endfunction()

# paceline_precompile(LEVEL HEADER...) makes the set for a level, from the usual headers and these.
function(paceline_precompile level)
  set(headers algorithm array atomic chrono cmath condition_variable deque filesystem fstream
              functional future map memory mutex optional set span sstream string thread variant
              vector fmt/format.h google/protobuf/extension_set.h
              google/protobuf/generated_message_util.h ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  set(target paceline_headers${level})
  file(CONFIGURE OUTPUT ${target}.cpp CONTENT "")
  add_library(${target} OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp")
  paceline_compile_options(${target} "${level}")
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json
                                          protobuf::libprotobuf-lite)
  target_precompile_headers(${target} PRIVATE ${headers})
endfunction()
paceline_precompile("")
paceline_precompile(1 nlohmann/json.hpp)

# paceline_compile_apart(OPTIONS FILE...) compiles each file by itself, with those options added.
function(paceline_compile_apart options)
  set_source_files_properties(${ARGN} PROPERTIES
    COMPILE_OPTIONS "${options}" SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# paceline_sources(TARGET LEVEL ENTRY...) gives a target its sources. An entry is a file, or a folder
# that stands for every .cpp below it.
function(paceline_sources target level)
  foreach(entry IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH entry NORMALIZE OUTPUT_VARIABLE sources)
    if(IS_DIRECTORY "${sources}")
      file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${sources}/*.cpp")
    endif()
    target_sources(${target} PRIVATE ${sources})
    list(FILTER sources INCLUDE REGEX "[.]cpp$")
    foreach(source IN LISTS sources)
      # A file's macros must reach its own headers, and no other file.
      file(STRINGS "${source}" macros REGEX "^#define" LIMIT_COUNT 1)
      if(macros)
        paceline_compile_apart("" "${source}")
      endif()
    endforeach()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  paceline_compile_options(${target} "${level}")
  if(CMAKE_UNITY_BUILD)
    target_precompile_headers(${target} REUSE_FROM paceline_headers${level})
  endif()
endfunction()

# paceline_library(NAME [OPTIMIZE LEVEL] SOURCES ... [PUBLIC libraries] [PRIVATE libraries]) makes
# paceline_NAME.
function(paceline_library name)
  cmake_parse_arguments(ARG "" OPTIMIZE "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(paceline_${name} STATIC)
  paceline_sources(paceline_${name} "${ARG_OPTIMIZE}" ${ARG_SOURCES})
  target_compile_features(paceline_${name} PUBLIC cxx_std_20)
  target_include_directories(paceline_${name} PUBLIC "${PROJECT_SOURCE_DIR}")
  target_link_libraries(paceline_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# Everything that users run or that their programs load.
add_custom_target(paceline_programs)

# paceline_program(NAME [OPTIMIZE LEVEL] SOURCES ... LIBRARIES ...) makes bin/NAME.
function(paceline_program name)
  cmake_parse_arguments(ARG "" OPTIMIZE "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name})
  paceline_sources(${name} "${ARG_OPTIMIZE}" ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES})
  if(name MATCHES "^paceline")
    add_dependencies(paceline_programs ${name})
    set_property(GLOBAL APPEND PROPERTY PACELINE_PROGRAMS ${name})
  endif()
endfunction()
