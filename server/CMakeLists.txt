paceline_library(server_core
  SOURCES collectives outer rows tables
          chunk_request.cpp chunk_task.cpp log_entry.cpp replica.cpp replication_log.cpp
          reply_queue.cpp rounds.cpp shard.cpp shard_key.cpp shard_set.cpp snapshot.cpp
          snapshots.cpp staleness.cpp table_memory_watch.cpp task_batch.cpp worker_table.cpp
  PUBLIC paceline_common
  PRIVATE absl::flat_hash_set)
# Under a sanitizer, Abseil's headers would otherwise change a layout that its library relies on.
paceline_compile_apart(-DNDEBUG_SANITIZER rows/record_map.cpp)

paceline_program(paceline-server
  SOURCES daemon main.cpp
  LIBRARIES paceline_server_core paceline_transport paceline_common)
