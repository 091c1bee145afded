set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
set(schemas keys tables reports accounts checkpoint exchange replication control agent nodes
            doctor tensorboard)
list(TRANSFORM schemas APPEND .proto OUTPUT_VARIABLE schema_files)

foreach(schema IN LISTS schemas)
  add_custom_command(
    OUTPUT "${generated}/proto/${schema}.pb.cc" "${generated}/proto/${schema}.pb.h"
    COMMAND protobuf::protoc -I "${PROJECT_SOURCE_DIR}" --cpp_out "${generated}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${schema}.proto"
    DEPENDS ${schema_files}
    VERBATIM)
  list(APPEND sources "${generated}/proto/${schema}.pb.cc")
endforeach()

# Builds whose schemas differ refuse each other.
set(digests "")
foreach(file IN LISTS schema_files)
  file(SHA256 "${CMAKE_CURRENT_SOURCE_DIR}/${file}" digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING ${digest} 0 8 digest)
set(PACELINE_BUILD "${PROJECT_VERSION}+${digest}" PARENT_SCOPE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schema_files})

add_custom_target(paceline_schemas DEPENDS ${sources})
paceline_library(proto SOURCES ${sources} PUBLIC protobuf::libprotobuf-lite PRIVATE fmt::fmt)
target_include_directories(paceline_proto SYSTEM PUBLIC "${generated}")
target_compile_options(paceline_proto PRIVATE -w)
add_dependencies(paceline_proto paceline_schemas)
