# What `cmake --install` copies, in components. Any prefix can be moved as a whole: programs look for
# each other in their own folder, and for the CUDA module and the hook for scripts in ../lib. So the
# folders' names are fixed.
include(CMakePackageConfigHelpers)

get_property(programs GLOBAL PROPERTY PACELINE_PROGRAMS)
# Only the scripts in bench/ run these.
list(REMOVE_ITEM programs paceline-bench-accounting paceline-bench-server)
if(TARGET paceline_cuda_module)
  list(APPEND programs paceline_cuda_module)
endif()
# To leave room for another RUNPATH at installation, CMake would pad the one in the build folder with
# an empty entry, which the loader takes for the current directory.
set_target_properties(${programs} paceline_shared PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS ${programs} RUNTIME DESTINATION bin COMPONENT programs
                            LIBRARY DESTINATION lib COMPONENT programs)
install(FILES python/attach/sitecustomize.py DESTINATION lib/paceline/attach COMPONENT programs)

install(TARGETS paceline_shared EXPORT paceline LIBRARY DESTINATION lib COMPONENT library)
install(EXPORT paceline NAMESPACE paceline:: FILE paceline-config.cmake
        DESTINATION lib/cmake/paceline COMPONENT library)
write_basic_package_version_file(paceline-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/paceline-config-version.cmake"
        DESTINATION lib/cmake/paceline COMPONENT library)
install(CODE "include([[${CMAKE_CURRENT_LIST_DIR}/public_headers.cmake]])
              paceline_install_headers([[${PROJECT_SOURCE_DIR}]] ${PACELINE_PUBLIC_HEADERS})"
        COMPONENT library)

install(FILES LICENSE DESTINATION share/doc/paceline RENAME copyright COMPONENT manual)
install(FILES LICENSE README.md DESTINATION share/doc/paceline COMPONENT manual)
install(DIRECTORY docs examples DESTINATION share/doc/paceline USE_SOURCE_PERMISSIONS
        COMPONENT manual PATTERN __pycache__ EXCLUDE PATTERN build EXCLUDE)

# The wheel is the Python sources, with this and `programs` installed among them.
if(TARGET paceline_native)
  set_target_properties(paceline_native PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS paceline_native LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
endif()
