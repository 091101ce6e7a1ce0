# Runs llama.cpp's server for as long as the script that sources this. Downloads are cached.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/letta-agent/real-model
mkdir -p "$cache"
scratch=$(mktemp -d "$cache/run.XXXXXX")
server=

clean_up() {
  if [ -n "$server" ] && kill "$server" 2>/dev/null; then
    wait "$server" || true
  fi
  rm -rf "$scratch"
}
trap clean_up EXIT

install_llama() {
  local installer
  for installer in micromamba mamba conda; do
    command -v "$installer" >/dev/null || continue
    # The marker tells a finished install from an interrupted one.
    rm -rf "$cache/llama.cpp"
    "$installer" create --yes --quiet --prefix "$cache/llama.cpp" --override-channels --channel conda-forge llama.cpp
    touch "$cache/llama.cpp/complete"
    return
  done
  echo "put llama.cpp's llama-server on PATH, or micromamba, mamba or conda to install it" >&2
  exit 2
}

# convert SCRIPT MODEL: makes the file MODEL with a script that needs Python 3, unless it is there.
convert() {
  [ ! -f "$2" ] || return 0
  python3 -m venv "$scratch/python"
  "$scratch/python/bin/python" -m pip install --quiet gguf huggingface_hub ml_dtypes numpy safetensors
  "$scratch/python/bin/python" "$1" "$scratch/model.gguf"
  mv "$scratch/model.gguf" "$2"
}

# serve OPTION...: starts the server, and sets `url`.
serve() {
  if ! llama=$(command -v llama-server); then
    [ -f "$cache/llama.cpp/complete" ] || install_llama
    llama=$cache/llama.cpp/bin/llama-server
  fi
  # Port 0 takes a free one, which the log names once the model is loaded.
  "$llama" --host 127.0.0.1 --port 0 "$@" >"$scratch/log" 2>&1 &
  server=$!
  deadline=$((SECONDS + 300))
  until url=$(grep -s -m 1 'listening on' "$scratch/log" | grep -o 'http://127.0.0.1:[0-9]*'); do
    if ! kill -0 "$server" 2>/dev/null || [ "$SECONDS" -ge "$deadline" ]; then
      tail -n 20 "$scratch/log" >&2
      echo "llama-server did not start" >&2
      exit 2
    fi
    sleep 0.2
  done
}
