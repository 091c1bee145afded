# Runs at installation. paceline_install_headers(SOURCES HEADER...) copies the headers, and all that
# they include, side by side into include/paceline, so that names such as common/base/clock.h cannot meet
# those of the user's project.
function(paceline_install_headers sources)
  set(folder "${CMAKE_INSTALL_PREFIX}/include/paceline")
  set(headers ${ARGN})
  set(done "")
  set(installed "")
  while(headers)
    list(POP_FRONT headers header)
    list(APPEND done "${header}")
    cmake_path(GET header FILENAME name)
    list(FIND installed "${folder}/${name}" earlier)
    if(earlier GREATER -1)
      message(FATAL_ERROR "Two public headers are named ${name}. Rename ${header}.")
    endif()
    list(APPEND installed "${folder}/${name}")

    file(READ "${sources}/${header}" text)
    string(REGEX MATCHALL "#include \"[^\"]+" included "${text}")
    list(TRANSFORM included REPLACE "#include \"" "")
    list(APPEND headers ${included})
    list(REMOVE_DUPLICATES headers)
    list(REMOVE_ITEM headers ${done})

    # The copy makes the folders, with the permissions of all that is installed.
    file(INSTALL "${sources}/${header}" DESTINATION "${folder}")
    string(REGEX REPLACE "#include \"[^\"]*/([^\"]+)\"" "#include <paceline/\\1>" text "${text}")
    file(WRITE "$ENV{DESTDIR}${folder}/${name}" "${text}")
  endwhile()
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()
