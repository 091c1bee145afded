# paceline_sources(TARGET ENTRY...) gives a target its sources, and our warnings. An entry is a file,
# or a folder that stands for every .cpp below it. In a unity build each folder is one unit, and the
# single files together are another, so that the libraries' headers are read once for each.
function(paceline_sources target)
  foreach(entry IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH entry NORMALIZE OUTPUT_VARIABLE sources)
    set(unit files)
    if(IS_DIRECTORY "${sources}")
      string(MAKE_C_IDENTIFIER "${entry}" unit)
      file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${sources}/*.cpp")
    endif()
    foreach(source IN LISTS sources)
      # A file that defines macros is compiled by itself, so that they reach no other.
      file(STRINGS "${source}" macros REGEX "^#define" LIMIT_COUNT 1)
      if(NOT macros)
        set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${unit})
      endif()
    endforeach()
    target_sources(${target} PRIVATE ${sources})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE ${PACELINE_WARNINGS})
endfunction()

# paceline_library(NAME SOURCES ... [PUBLIC libraries] [PRIVATE libraries]) makes paceline_NAME.
function(paceline_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(paceline_${name} STATIC)
  paceline_sources(paceline_${name} ${ARG_SOURCES})
  target_compile_features(paceline_${name} PUBLIC cxx_std_20)
  target_include_directories(paceline_${name} PUBLIC "${PROJECT_SOURCE_DIR}")
  target_link_libraries(paceline_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# Everything that users run or that their programs load.
add_custom_target(paceline_programs)

# paceline_program(NAME SOURCES ... LIBRARIES ...) makes bin/NAME.
function(paceline_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name})
  paceline_sources(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES})
  if(name MATCHES "^paceline")
    add_dependencies(paceline_programs ${name})
    set_property(GLOBAL APPEND PROPERTY PACELINE_PROGRAMS ${name})
  endif()
endfunction()
