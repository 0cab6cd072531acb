#!/usr/bin/env bash
# Measures the wall time and peak memory of each command and of the library example, on small, typical and very large
# inputs. Prints Markdown. Requires ffmpeg, GNU time and `cargo build --release --bins --examples`.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
engine=$root/target/release/tnet-engine
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

make_photo() {
    mkdir -p "$1"/{hazy,clear}
    ffmpeg -nostdin -v error -i "$root/samples/hazy.jpg" -vf "scale=$1,noise=alls=6" -q:v 3 "$1/hazy/1.jpg"
    cp "$1/hazy/1.jpg" "$1/clear"
}

make_directory() {
    mkdir -p "$1/hazy"
    ffmpeg -nostdin -v error -i 64x64/hazy/1.jpg -vf loop=-1:1,noise=alls=6:allf=t -frames:v "$1" "$1/hazy/%d.jpg"
    cp -R "$1/hazy" "$1/clear"
}

make_video() {
    ffmpeg -nostdin -v error -i "$root/samples/hazy.jpg" -frames:v "$1" -preset ultrafast \
        -vf "scale=960:540,format=yuv420p,loop=-1:1,setpts=N/30/TB,fps=30,crop=640:360:160+160*sin(n/120):90" "$1.mp4"
}

# time_row NAME PROGRAM ARGUMENT...: prints a table row, running PROGRAM once per input with @ replaced by the input.
time_row() {
    local input seconds kilobytes arguments=("${@:3}")
    printf '| %s |' "$1"
    for input in "${inputs[@]}"; do
        command time -f '%e %M' -o time.log "$2" "${arguments[@]//@/$input}" >/dev/null 2>stderr.log ||
            { cat stderr.log >&2; exit 1; }
        read -r seconds kilobytes <time.log
        printf ' %s s, %d MB |' "$seconds" $((kilobytes * 1024 / 1000000))
        rm -rf out out.*
    done
    echo
}

start_table() {
    inputs=("${@:2}")
    printf '\n| %s |' "$1"
    printf ' %s |' "${inputs[@]}"
    printf '\n| --- |%s\n' "$(printf ' --- |%.0s' "${inputs[@]}")"
}

start_table "One JPEG" 64x64 4000x3000 12000x8334 60000x40
for size in "${inputs[@]}"; do make_photo "$size"; done
time_row infer "$engine" infer @/hazy/1.jpg -o out.jpg
time_row "infer --keep-brightness" "$engine" infer @/hazy/1.jpg -o out.jpg --keep-brightness
time_row "infer --haze-map" "$engine" infer @/hazy/1.jpg -o out.jpg --haze-map out.png
time_row "infer --compare" "$engine" infer @/hazy/1.jpg -o out.jpg --compare out.png
time_row "infer, to PNG" "$engine" infer @/hazy/1.jpg -o out.png
time_row "The library example" "$root/target/release/examples/dehaze" @/hazy/1.jpg out.jpg
time_row eval "$engine" eval @
time_row synth "$engine" synth @/clear -o out
time_row "train, 2 steps" "$engine" train --clear @/clear --steps 2 --out out

start_table "Files of 64x64" 100 1000 10000
for count in "${inputs[@]}"; do make_directory "$count"; done
time_row infer "$engine" infer @/hazy -o out/
time_row "eval --results" "$engine" eval @ --results @/hazy
time_row synth "$engine" synth @/clear -o out
time_row "train, 2 steps" "$engine" train --data @ --steps 2 --out out
time_row "ablate, 3 rows of 2 steps" "$engine" ablate --data @ --test 64x64 --tables 3 --recipe fast --steps 2 --out out

start_table "Frames of 640x360" 30 300 3000
for frames in "${inputs[@]}"; do make_video "$frames"; done
time_row "infer --preset veryfast" "$engine" infer @.mp4 --preset veryfast -o out.mp4

start_table "No input" "Once"
time_row "export, to ONNX" "$engine" export -o out.onnx
time_row info "$engine" info
time_row doctor "$engine" doctor
