#!/bin/bash
# Sourced by the scripts whose arguments name steps. Each step is a function, step_NAME.

run_steps() {
    local step started
    for step; do
        declare -F "step_$step" >/dev/null || { echo "there is no step called $step" >&2 && exit 2; }
        started=$SECONDS
        "step_$step"
        echo "$0: $step passed in $((SECONDS - started)) s"
    done
}
