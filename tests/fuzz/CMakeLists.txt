paceline_fuzzer(host_file SOURCES host_file.cpp LIBRARIES paceline_launcher)
paceline_fuzzer(messages
  SOURCES messages.cpp
  LIBRARIES paceline_kvstore paceline_launcher paceline_scheduler_core
            paceline_server_core)
paceline_fuzzer(table_messages
  SOURCES table_messages_fuzzer.cpp LIBRARIES paceline_kvstore paceline_server_core)
paceline_fuzzer(session SOURCES session_fuzzer.cpp LIBRARIES paceline_transport)
paceline_fuzzer(framing SOURCES framing_fuzzer.cpp LIBRARIES paceline_transport cppzmq)
paceline_fuzzer(manifest SOURCES manifest_fuzzer.cpp LIBRARIES paceline_run)
foreach(part file parts)
  paceline_fuzzer(table_${part}
    SOURCES table_${part}_fuzzer.cpp
    LIBRARIES paceline_scheduler_core paceline_server_core)
endforeach()
paceline_fuzzer(params SOURCES params_fuzzer.cpp LIBRARIES paceline_train)
paceline_fuzzer(safetensors SOURCES safetensors_fuzzer.cpp LIBRARIES paceline_common)
foreach(format idx image jpeg label_file recordio shards tfrecord)
  paceline_fuzzer(${format} SOURCES ${format}_fuzzer.cpp LIBRARIES paceline_data)
endforeach()
