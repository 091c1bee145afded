paceline_library(server_core
  SOURCES chunk_task.cpp contribution.cpp held_key.cpp reply_queue.cpp request_reader.cpp rounds.cpp
          seats.cpp shard.cpp shard_tally.cpp snapshot.cpp staleness.cpp task_batch.cpp
          thread_team.cpp
  PUBLIC paceline_common)

paceline_program(paceline-server
  SOURCES accountant.cpp daemon.cpp main.cpp worker_links.cpp
  LIBRARIES paceline_server_core paceline_transport paceline_common)
