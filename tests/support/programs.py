"""Stand-ins, in bash, for what the launch scripts start. Each notes its starts in the folder $SHARED."""

from pathlib import Path
from typing import NamedTuple

from tests.support.processes import wait_until

# Written whole and then renamed. Names sort by time.
_NOTE = r"""
note() {
  local file=$SHARED/$1.$(date +%s%N).$$
  { env -0; printf '%s\0' "PID=$$" -- "${@:2}"; } >"$file.part" && mv "$file.part" "$file.start"
}
"""
SERVER = rf"""{_NOTE}
[[ $2 != *find_spec* ]] || exit 0
sleep 600 &
echo "serving"
note server "$@"
[[ ! -f $SHARED/broken ]] || exit 7
wait
"""
TRAINER = rf"""{_NOTE}
save() {{
  sleep 0.2
  for file in "$SHARED"/server.*.start; do
    pid=${{file%.start}}
    if kill -0 "${{pid##*.}}" 2>/dev/null; then echo "saved beside a server"; fi
  done >>"$SHARED/saved"
  exit 143
}}
trap save TERM
sleep 600 &
note "trainer${{HS_JAX_PROCESS_ID:-}}" "$@"
until [[ -s $SHARED/finish ]]; do sleep 0.05; done
exit "$(<"$SHARED/finish")"
"""
RAY = rf"""{_NOTE}
sleep 600 &
note "ray$HS_JAX_PROCESS_ID" "$@"
"""
# Like a container, the server outlives the client, until `rm`.
DOCKER = rf"""{_NOTE}
[[ $* != *find_spec* ]] || exit 0
if [[ $1 == rm ]]; then kill -- "-$(<"$SHARED/$3")"; rm "$SHARED/$3"; exit; fi
mapfile -t variables
for word; do [[ $word != --name=* ]] || name=${{word#*=}}; done
(
  for variable in $(compgen -e); do [[ " PATH SHARED FAKE_VM " == *" $variable "* ]] || export -n "$variable"; done
  export "${{variables[@]}}"
  exec setsid sglang-python "$@"
) &
echo $! >"$SHARED/$name"
wait
"""
GCSFUSE = f'{_NOTE}\nnote gcsfuse "$@"; touch ~/mounted'


class Start(NamedTuple):
    variables: dict[str, str]
    arguments: list[str]

    @property
    def pid(self):
        return int(self.variables["PID"])

    def flag(self, name):
        return [word.partition("=")[2] for word in self.arguments if word.startswith(f"--{name}=")][-1]


def starts_of(folder, program, at_least=0):
    wait_until(lambda: len(list(folder.glob(f"{program}.*.start"))) >= at_least)
    starts = []
    for file in sorted(folder.glob(f"{program}.*.start")):
        words = file.read_text().split("\0")[:-1]
        end = words.index("--")
        starts.append(Start(dict(word.split("=", 1) for word in words[:end]), words[end + 1 :]))
    return starts


def command_lines():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            yield path.read_bytes()
        except OSError:
            continue
