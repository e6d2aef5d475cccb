// The checker's verdict on a call's schedules.
#pragma once

#include "algos/layouts.h"

#include <string>
#include <vector>

extern "C" {
#include "algos/check/checker.h"
#include "base/error.h"
}

// The first fault, or "" if there is none.
inline std::string fault(const rlx_check &check, const Schedules &schedules)
{
    std::vector<const rlx_schedule *> plain;
    for (const Schedule &s : schedules) {
        if (!s)
            return std::string("not built: ") + rlx_error_last();
        plain.push_back(s.get());
    }
    return rlx_check_schedules(&check, plain.data()) == rlxSuccess ? "" : rlx_error_last();
}
