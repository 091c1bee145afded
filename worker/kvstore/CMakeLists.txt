paceline_library(kvstore
  SOURCES accounts.cpp chunk_states.cpp client.cpp device_flags.cpp device_lanes.cpp
          forked_children.cpp host_links.cpp host_rounds.cpp job_status.cpp key_table.cpp
          kvstore.cpp kvstore_arrays.cpp kvstore_recovery.cpp local_cluster.cpp pinned_pages.cpp
          pipeline.cpp relay.cpp remote_cluster.cpp report_encoding.cpp resident_keys.cpp
          residuals.cpp server_links.cpp staging.cpp store_type.cpp transfer.cpp
  PUBLIC paceline_common
  PRIVATE paceline_device paceline_scheduler_core paceline_server_core paceline_transport)
