#!/usr/bin/env bash
# Measures Y4M streams through `tnet-engine infer -`.
#
#   benches/stream.sh speed [VIDEO]              the frame rate, beside `cat` and an ffmpeg pass-through
#   benches/stream.sh memory [INFER OPTION...]   the resident memory over a long stream, on Linux
#
# VIDEO is scaled to SIZE. The default is a 60 frames/s pan over samples/hazy.jpg, with sensor noise.
# ENGINE is the executable's path, FRAMES is the frame count, and SIZE is the frame size: by default 1920x1080 for
# `speed`, and 320x180 for `memory`.
set -euo pipefail

engine=${ENGINE:-target/release/tnet-engine}
sample=$(dirname "$0")/../samples/hazy.jpg
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
clip=$work_directory/clip.y4m
# The clip is repeated, which also gives a scene cut.
clip_frames=100

# Writes a pan of WIDTH x HEIGHT to the clip.
create_pan_clip() {
    local filters="scale=$1*3/2:$2*3/2,format=yuv420p,loop=-1:1,setpts=N/60/TB,fps=60"
    filters+=",crop=$1:$2:$1/4*(1+sin(n/240)):$2/4,noise=alls=4:allf=t"
    ffmpeg -nostdin -v error -i "file:$sample" -vf "$filters" -frames:v "$clip_frames" "$clip"
}

# Splits the clip into its header line and its frames.
split_clip() {
    head -n 1 "$clip" >"$clip.header"
    tail -n +2 "$clip" >"$clip.frames"
    rm "$clip"
}

# Prints the clip's frames COUNT times.
repeat_frames() {
    local index
    for ((index = 0; index < $1; index++)); do
        cat "$clip.frames"
    done
}

# Prints LABEL and the frame rate of COMMAND..., from start to exit, between two pipes.
measure_frame_rate() {
    local TIMEFORMAT=%R seconds
    seconds=$({ time { cat "$clip.header" && repeat_frames "$repeat_count"; } |
        "${@:2}" 2>&3 | cat >/dev/null; } 3>&2 2>&1)
    awk -v label="$1" -v frames="$((repeat_count * clip_frames))" -v seconds="$seconds" \
        'BEGIN { printf "%-12s %6.1f frames/s\n", label, frames / seconds }'
}

case ${1:-} in
    speed)
        repeat_count=$((${FRAMES:-600} / clip_frames))
        size=${SIZE:-1920x1080}
        if [[ $# -gt 1 ]]; then
            ffmpeg -nostdin -v error -stream_loop -1 -i "file:$2" -vf "scale=$size,format=yuv420p" \
                -frames:v "$clip_frames" "$clip"
        else
            create_pan_clip "${size%x*}" "${size#*x}"
        fi
        split_clip
        measure_frame_rate cat cat
        measure_frame_rate ffmpeg ffmpeg -v error -f yuv4mpegpipe -i - -f yuv4mpegpipe -
        measure_frame_rate tnet-engine "$engine" infer --quiet -
        ;;
    memory)
        repeat_count=$((${FRAMES:-100000} / clip_frames))
        size=${SIZE:-320x180}
        create_pan_clip "${size%x*}" "${size#*x}"
        split_clip
        mkfifo "$work_directory/input"
        "$engine" infer --quiet "${@:2}" "$work_directory/input" -o - >/dev/null &
        engine_pid=$!
        exec 3>"$work_directory/input"
        cat "$clip.header" >&3
        for ((tenth = 1; tenth <= 10; tenth++)); do
            repeat_frames "$((repeat_count / 10))" >&3
            awk -v frames="$((tenth * (repeat_count / 10) * clip_frames))" \
                '/^VmRSS/ { printf "%7d frames %7.1f MB\n", frames, $2 * 1024 / 1e6 }' "/proc/$engine_pid/status"
        done
        exec 3>&-
        wait "$engine_pid"
        ;;
    *)
        echo "usage: $0 speed [VIDEO] | memory [INFER OPTION...]" >&2
        exit 2
        ;;
esac
