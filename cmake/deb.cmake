# CPack's settings for the .deb: the programs, the C++ library and the manual.
set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Paceline project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "parameter-server training system")
set(CPACK_PACKAGE_DESCRIPTION
    "A launcher, a scheduler, servers and a worker that trains image classifiers,
and the C++ library through which other programs use the servers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "openssh-client, rsync")
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_PACELINE_SOURCES "${PROJECT_SOURCE_DIR}")
set(CPACK_PRE_BUILD_SCRIPTS "${CMAKE_CURRENT_LIST_DIR}/deb_contents.cmake")
include(CPack)
