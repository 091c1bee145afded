# In a unity build, a file that defines macros is compiled by itself, so that they reach no other.
function(paceline_keep_macros_apart)
  foreach(source IN LISTS ARGN)
    file(STRINGS "${source}" macros REGEX "^#define" LIMIT_COUNT 1)
    if(macros)
      set_source_files_properties("${source}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

# paceline_library(NAME SOURCES ... [PUBLIC libraries] [PRIVATE libraries]) makes paceline_NAME.
function(paceline_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(paceline_${name} STATIC ${ARG_SOURCES})
  paceline_keep_macros_apart(${ARG_SOURCES})
  target_compile_features(paceline_${name} PUBLIC cxx_std_20)
  target_include_directories(paceline_${name} PUBLIC "${PROJECT_SOURCE_DIR}")
  target_compile_options(paceline_${name} PRIVATE ${PACELINE_WARNINGS})
  target_link_libraries(paceline_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# Everything that users run or that their programs load.
add_custom_target(paceline_programs)

# paceline_program(NAME SOURCES ... LIBRARIES ...) makes bin/NAME.
function(paceline_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  paceline_keep_macros_apart(${ARG_SOURCES})
  target_compile_options(${name} PRIVATE ${PACELINE_WARNINGS})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES})
  if(name MATCHES "^paceline")
    add_dependencies(paceline_programs ${name})
    set_property(GLOBAL APPEND PROPERTY PACELINE_PROGRAMS ${name})
  endif()
endfunction()
