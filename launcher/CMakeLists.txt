# What needs no process and no network.
paceline_library(launcher_parsers
  SOURCES agent_line.cpp host_file.cpp placement.cpp
  PUBLIC paceline_common)

paceline_library(launcher
  SOURCES addresses.cpp agent.cpp agent_host.cpp allocation.cpp attempt.cpp bench_arguments.cpp
          bench_command.cpp bench_scaling.cpp cause.cpp child.cpp crew.cpp dry_run.cpp
          event_loop.cpp fleet.cpp gpu_shares.cpp inquest.cpp job_commands.cpp job_plan.cpp
          join.cpp last_summary.cpp
          launch.cpp launch_config.cpp name_lookup.cpp process_tree.cpp reception.cpp
          remote_command.cpp site.cpp status_command.cpp supervisor.cpp torch_variables.cpp
          traceback.cpp transcript.cpp
  PUBLIC paceline_launcher_parsers paceline_common paceline_transport
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)
target_compile_options(paceline_launcher PRIVATE -O1)

paceline_library(doctor
  SOURCES doctor/checkup.cpp doctor/decode_probe.cpp doctor/doctor.cpp doctor/doctor_config.cpp
          doctor/expedition.cpp doctor/link_probe.cpp doctor/link_survey.cpp doctor/probe.cpp
  PUBLIC paceline_launcher
  PRIVATE paceline_common nlohmann_json::nlohmann_json)
target_compile_options(paceline_doctor PRIVATE -O1)

paceline_program(paceline SOURCES main.cpp LIBRARIES paceline_doctor paceline_launcher)
