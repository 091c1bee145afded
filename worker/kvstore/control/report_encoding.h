#pragma once

#include "proto/control.pb.h"
#include "worker/kvstore/reports.h"

namespace paceline {

wire::ToScheduler encode(const RunDescription& description);
wire::ToScheduler encode(const StepReport& report);
wire::ToScheduler encode(const EpochReport& report);
wire::ToScheduler encode(const ValidationReport& report);
wire::ToScheduler encode(const InputReport& report);

}  // namespace paceline
