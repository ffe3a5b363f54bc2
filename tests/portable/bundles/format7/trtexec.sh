#!/bin/sh
cd "$(dirname "$0")" || exit
PATH="$PATH:/usr/src/tensorrt/bin"
# By default the builder may take all of the GPU's memory, which on a Jetson is the system's too. The size is in MiB.
case "$*" in *--memPoolSize*) ;; *) set -- --memPoolSize=workspace:1024 "$@" ;; esac
if command -v trtexec >/dev/null && ! trtexec --help 2>&1 | grep -q -e --fp16; then
  echo "This trtexec has no --fp16, as from TensorRT 11. Use deploykit build, or export with --target tensorrt." >&2
  exit 2
fi
exec trtexec \
  --onnx=model.onnx \
  --saveEngine=model.engine \
  --fp16 \
  --int8 \
  --profilingVerbosity=detailed \
  --minShapes=input:1x160x160x3 \
  --optShapes=input:1x160x160x3 \
  --maxShapes=input:1x160x160x3 \
  "$@"
