// One layer's step: a job for each head of each row.
#pragma once

#include "tieredkv.h"

namespace tkv {

int64_t count_jobs(const tkv_step& step);

// Call it from a Team's `work`.
void run_job(const tkv_step& step, int64_t job);

}  // namespace tkv
