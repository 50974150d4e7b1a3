#!/bin/bash
# What the scripts share. Source it from the root of the checkout.

# The exit status of a script that needs something which it cannot install.
readonly UNAVAILABLE=69

# unavailable NEED: ends the script for want of NEED, which also says how to get it. A script asks
# for such things as late as it can, so that all its other checks have run.
unavailable() {
    echo "$0 needs $1" >&2
    [[ -z ${BT_TEST_NEED_FILE-} ]] || echo "$1" >"$BT_TEST_NEED_FILE"
    exit $UNAVAILABLE
}

# from_conda_forge WHAT PREFIX PACKAGE...
from_conda_forge() {
    command -v micromamba >/dev/null || unavailable "$1, from conda-forge: install micromamba"
    micromamba create --yes --quiet --prefix "$2" -c conda-forge "${@:3}" >&2 ||
        unavailable "$1, which micromamba could not install from conda-forge"
}

# Runs the named steps, each of which is a function, step_NAME. If `left_out` names a file, a step
# that ends as unavailable is listed there, and is no failure.
run_steps() {
    local step started status need
    check_steps "$@"
    for step; do
        started=$SECONDS
        need=${left_out:+$left_out.$step}
        # Within `if` or before `||`, the step would go on after a command of it had failed.
        set +e
        (
            set -e
            BT_TEST_NEED_FILE=${need:-${BT_TEST_NEED_FILE-}} "step_$step"
        )
        status=$?
        set -e
        if ((status == 0)); then
            echo "$0: $step passed in $((SECONDS - started)) s"
        elif ((status == UNAVAILABLE)) && [[ -s $need ]]; then
            echo "  $step, from where it needs $(<"$need")" >>"$left_out"
        else
            echo "$0: $step failed" | tee --append "${failures:-/dev/null}" >&2
            exit $status
        fi
    done
}

check_steps() {
    local step
    for step; do
        declare -F "step_$step" >/dev/null || { echo "there is no step called $step" >&2 && exit 2; }
    done
}

# run_steps_beside STEP... -- STEP...: runs the second list, and meanwhile the first at a lower
# priority. The first is for steps that mostly compile, and its output comes at the end.
run_steps_beside() (
    local background=()
    while [[ $1 != -- ]]; do
        background+=("$1")
        shift
    done
    log=$(mktemp)
    # So that the last line names the step that failed.
    failures=$(mktemp)
    set -m
    (
        renice --priority 10 --pid $BASHPID >/dev/null 2>&1 || true
        run_steps "${background[@]}"
    ) </dev/null >"$log" 2>&1 &
    group=$!
    set +m
    trap 'kill -- "-$group" 2>/dev/null || true; cat "$log" "$failures"; rm "$log" "$failures"' EXIT
    run_steps "${@:2}"
    wait "$group"
)

# `cargo test`, where a name filter or a --skip pattern that matches no test is a failure.
cargo_test() {
    cargo test --locked --quiet --config "target.'cfg(all())'.runner = ['$PWD/ci/filtered']" "$@"
}
