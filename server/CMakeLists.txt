paceline_library(server_core
  SOURCES collectives outer rows tables
          chunk_request.cpp chunk_task.cpp log_entry.cpp replica.cpp replication_log.cpp
          reply_queue.cpp rounds.cpp shard.cpp shard_key.cpp shard_set.cpp snapshot.cpp
          snapshots.cpp staleness.cpp task_batch.cpp worker_table.cpp
  PUBLIC paceline_common)

paceline_program(paceline-server
  SOURCES daemon main.cpp
  LIBRARIES paceline_server_core paceline_transport paceline_common)
