file(GLOB api CONFIGURE_DEPENDS *.cpp)
paceline_library(kvstore
  SOURCES ${api} exchange staging cluster control calls position local tables
  PUBLIC paceline_common
  PRIVATE paceline_device paceline_scheduler_core paceline_server_core paceline_transport)
# Every worker must come to the same shares, whatever its processor.
paceline_compile_apart(-ffp-contract=off position/share_policy.cpp position/worker_pace.cpp)
