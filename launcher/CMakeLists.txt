paceline_library(launcher OPTIMIZE 1
  SOURCES process hosts agent remote plan supervise nodes commands doctor
  PUBLIC paceline_run paceline_transport
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)

paceline_program(paceline OPTIMIZE 1 SOURCES main.cpp LIBRARIES paceline_launcher)

# What the agent puts on its workers' PYTHONPATH. A link, so that an edit needs no build.
set(attach "${PROJECT_BINARY_DIR}/lib/paceline/attach")
file(MAKE_DIRECTORY "${attach}")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/attach/sitecustomize.py" "${attach}/sitecustomize.py"
     SYMBOLIC)
