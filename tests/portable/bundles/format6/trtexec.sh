#!/bin/sh
cd "$(dirname "$0")" || exit
PATH="$PATH:/usr/src/tensorrt/bin"
exec trtexec \
  --onnx=model.onnx \
  --saveEngine=model.engine \
  --fp16 \
  --int8 \
  --profilingVerbosity=detailed \
  "$@"
