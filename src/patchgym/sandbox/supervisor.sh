# shellcheck shell=bash
# Terse on purpose: `name=` empties, `done` is a word of ours, and requests call the functions.
# shellcheck disable=SC1007,SC1010,SC2015,SC2016,SC2059,SC2086,SC2093,SC2163,SC2164,SC2206,SC2317

# The first process of every sandbox. It needs bash 4.4 and coreutils, and no disk space.
#
# As PID 1 it cannot be signalled from inside, so it survives whatever a command does, and the end
# of its output can only mean that the sandbox was lost. It ends when its own input does.
#
# A request is "MARK CODE_LENGTH DATA_LENGTH\n", then the code to evaluate, then its data.
# An answer is "MARK WORD...\n", and raw bytes follow the word that names a stream. MARK is
# random, and no command ever sees it.
#
# Descriptors: 3 and 4 carry the current program's output and errors, 5 its status; 6 feeds the
# shell, 7 carries its output and 8 its statuses; 9 is our own; 20 and 21 lead to and from the relay.
#
# In bash 5.2, a timed read that expires before it starts leaves a signal mask of garbage. With
# SIGCHLD blocked, children stay zombies, so nothing here may count on their being reaped.

say() { printf '%s %s\n' "$mark" "$*"; }

# look_at FOLDER: the fields of a process or thread in /proc, from its state on.
look_at() {
    local line=
    read -r -d '' line <"$1/stat"
    fields=(${line##*) })
    [[ $line ]]
}
alive() { [[ $1 ]] && look_at "/proc/$1" && [[ ${fields[0]} != [ZX] ]]; }

# is_inmate FOLDER: of our namespace, or, where we have none, of our session, and not we ourselves.
is_inmate() { [[ ${1##*/} != "$$" ]] && look_at "$1" && [[ $$ == 1 || ${fields[3]} == "$$" ]]; }

# Give each descriptor a new pipe, so that what an earlier command left behind cannot write to it.
open_pipes() { for fd; do eval "exec $fd<> <(:)"; done; }
close_pipes() { exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&- 20>&- 21>&-; }

# pump STREAM FD: pass on what waits in a pipe, and never wait for more.
pump() {
    read -t 0 -u "$2" || return
    say "$1"
    dd if="/dev/fd/$2" iflag=nonblock bs=1M count=4 status=none </dev/null
    local status=$?
    ((status > 128)) && status=137 && kill -9 %?iflag  # if only stopped, it must not write later
    say end $status
    pause_ms=1
}

# What every command gets, in its own process.
confine() {
    echo 1000 >/proc/self/oom_score_adj  # out of memory, the kernel picks it and not us
    ulimit -c 0 "${ulimits[@]}"
    cd "$workdir" || { mkdir -p "$workdir" && cd "$workdir"; }
    unset LC_ALL OLDPWD
    export "${environment[@]}"
}

# unpack FOLDER LENGTH: a tar archive follows the request. Only for set-up, as it blocks.
unpack() {
    say err
    head -c "$2" | { mkdir -p "$1" && tar -xf - --no-same-owner -C "$1"; } 2>&1
    say done $?
}

# start_job COMMAND...: run one of the three functions below, in a process group of its own.
start_job() {
    open_pipes 3 4 5
    (
        confine
        [[ $data && $1 == program ]] && exec < <(close_pipes; printf %b "$data") && feeder=$!
        (exec >&3 2>&4; close_pipes; "$@")
        status=$?
        if [[ $feeder ]]; then  # if it was killed, the program took half its input for all of it
            kill -PIPE "$feeder"
            kill -CONT "$feeder"
            wait "$feeder"
            case $? in 137 | 143) status=137 ;; esac
        fi
        echo "  $status" >&5
        exit $status
    ) </dev/null >/dev/null &
    job=$! statuses=5 streams=("out 3" "err 4")
}

# program [NAME=VALUE]... -- ARGUMENT...
program() {
    [[ . -ef $workdir ]] || { echo "cannot enter $workdir" >&2; exit 126; }
    while [[ $1 != -- ]]; do export "$1"; shift; done
    type -P -- "$2" >/dev/null || { echo "$2: command not found" >&2; exit 127; }
    exec "$@"
}

# These two exit with an errno.
read_file() {
    [[ -e $1 ]] || exit 2
    [[ -d $1 ]] && exit 21
    [[ -f $1 ]] || exit 22
    [[ -r $1 ]] || exit 13
    command -p head -c "$2" -- "$1" || failed
}

write_file() {
    [[ -d $1 ]] && exit 21
    [[ -e $1 && ! -f $1 ]] && exit 22
    [[ -d ${1%/*}/ ]] || command -p mkdir -p -- "${1%/*}" || failed
    printf %b "$data" >"$1" || failed
}

failed() { exit $(($? > 128 ? $? : 5)); }

# Run the request's data in the long-lived shell, which is started anew if it has ended.
start_command() {
    if ! alive "$shell"; then
        open_pipes 6 7 8
        (confine; exec <&6 62>&7 63>&8; close_pipes; exec -a bash "$bash" -s) >/dev/null &
        shell=$!
    fi
    local lines='\\builtin eval -- %q </dev/null >&62 2>&62 62>&- 63>&-\n\\builtin echo "  $?" >&63\n'
    printf -v data %b "$data"
    # More than a pipe is sure to hold is written from the side, in case the shell never reads.
    if ((${#data} < 1000)); then printf "$lines" "$data" >&6; else printf "$lines" "$data" >&6 & fi
    job=$shell statuses=8 streams=("out 7")
}

# Bash can wait for input only by reading some, so statuses and requests start with spare bytes.
watch_job() {
    local status= stream
    read -r -N 1 -t "$pause" -u "$statuses"
    if read -t 0 -u "$statuses"; then
        read -r -t 30 -u "$statuses" status
    elif ! alive "$job" && ! read -t 0 -u "$statuses"; then
        ((statuses == 5)) && kill -9 -- "-$job"  # nobody is left to tell how the program ends
        kill -9 "$job"
        wait "$job"
        status=$?
    fi
    for stream in "${streams[@]}"; do pump $stream; done
    [[ $status =~ ^[0-9]{1,3}$ ]] && job= && say done "$status"
    active_at=$SECONDS
}

interrupt() { [[ $job ]] && kill -9 -- "-$job" "$job"; }

# start_relay PROGRAM [ARGUMENT]...
start_relay() {
    kill -9 "$relay"
    open_pipes 20 21
    (exec <&20 >&21; close_pipes; exec perl -e "$@") &
    relay=$!
    exec 20>/dev/fd/20  # for writing only, so that a write to a dead relay does not wait
}
feed_relay() { kill -CONT "$relay" && printf %b "$data" >&20; }
stop_relay() { kill -9 "$relay"; relay=; }

# End every other process.
sweep() {
    local folder found=1
    shell= relay=
    (($$ == 1)) && kill -9 -1
    while ((found)); do
        found=0
        for folder in /proc/[0-9]*/task/*; do
            is_inmate "$folder" && [[ ${fields[0]} != [ZX] ]] && kill -9 "${folder##*/}" && found=1
        done
        ((found)) && read -r -t 0.001 -u 9
    done
}

# Once a second, say whether the job is computing. What has been stopped since the last time goes on.
pulse() {
    local folder stream state=waiting before=$stopped
    stopped=
    for stream in "${streams[@]}"; do read -t 0 -u "${stream#* }" && state=working; done  # on us
    for folder in /proc/[0-9]*/task/*; do
        is_inmate "$folder" && [[ ${fields[0]} == [RDT] ]] || continue
        state=working
        [[ ${fields[0]} == T ]] || continue
        if [[ $before == *"<$folder>"* ]]; then kill -CONT "${folder##*/}"; else stopped+="<$folder>"; fi
    done
    say $state
}

renew() { lifetime=$((SECONDS + $1)); }

# `ulimit -d` holds for each process alone. Where they exceed it together, end the largest.
weigh() {
    local file pages total=0 most=0 largest
    [[ $$ == 1 && ${ulimits[*]} =~ -d\ ([0-9]+) ]] || return
    for file in /proc/[0-9]*/statm; do
        [[ $file != /proc/1/statm ]] && read -r _ pages _ <"$file" || continue
        ((total += pages, pages > most)) && most=$pages largest=${file//[^0-9]/}
    done
    ((total * 4 > BASH_REMATCH[1])) && kill -9 "$largest"
}

receive() {
    local part line code data=
    IFS= read -r -t 5 part  # timed, as a command may have written half a line here
    case $? in 0) line=$partial$part partial= ;; 1) leave ;; *) partial+=$part; return ;; esac
    [[ $line =~ $mark\ ([0-9]+)\ ([0-9]+)$ ]] || return
    local code_length=${BASH_REMATCH[1]} data_length=${BASH_REMATCH[2]}
    read -r -N "$code_length" code || leave
    ((data_length == 0)) || read -r -N "$data_length" data || leave
    serving=1
    eval "$code"
    serving= active_at=$SECONDS pause_ms=1
}

leave() {
    trap - EXIT
    [[ $1 ]] && say lost "$1"
    (($$ == 1)) || sweep
    [[ $scratch ]] && rm -rf -- "$scratch"
    exit 0
}

# Bash gives up when it cannot fork. End what took the processes, and carry on in a new bash.
recover() {
    sweep
    declare -p mark workdir environment ulimits scratch bash lifetime idle_timeout >&9
    declare -f >&9
    printf 'SECONDS=%d; serve\0' "$SECONDS" >&9
    [[ $job$serving ]] && say done 137
    shopt -s execfail
    exec -a bash /proc/self/exe -c 'read -r -d "" -u 9 state; eval "$state"'
    say wrecked
}

serve() {
    export -n LC_ALL
    LC_ALL=C job= shell= relay= feeder= stopped= pause_ms=1 active_at=$SECONDS
    set -m
    trap : {1..8} {10..16} {24..27} {29..31}  # or bash's own handlers would end it
    trap recover EXIT
    while :; do
        ((SECONDS <= lifetime)) || leave "it reached the end of its lease (sandbox.ttl_s)"
        ((SECONDS - active_at <= idle_timeout)) || leave "it was idle for sandbox.idle_timeout_s"
        printf -v pause 0.%03d "$pause_ms"
        ((pause_ms < 20)) && ((pause_ms *= 2))
        alive "$shell" || shell=  # before another process can get its number
        [[ $relay ]] && ! alive "$relay" && relay= && say relay_ended
        [[ $relay ]] && pump relay 21
        if ((SECONDS != second)); then
            second=$SECONDS
            weigh
            [[ $job ]] && pulse
        fi
        if [[ $job ]]; then
            watch_job
        else
            [[ $relay ]] || pause=0.9
            read -r -N 1 -t "$pause"
        fi
        read -t 0 && receive
    done
}

# boot MARK WORKDIR LIFETIME IDLE_TIMEOUT PATH_PREFIX ULIMITS SCRATCH [NAME=VALUE]...
boot() {
    mark=$1 workdir=$2 lifetime=$3 idle_timeout=$4 ulimits=($6) scratch=$7
    environment=(${LC_ALL+"LC_ALL=$LC_ALL"} "PATH=${5:+$5:}$PATH" "${@:8}")
    hash bash dd && mkdir -p "$workdir" && open_pipes 9 || exit
    bash=${BASH_CMDS[bash]}
    exec 2>/dev/null
    say done 0
    serve
}
