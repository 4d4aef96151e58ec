# shellcheck shell=bash
# Reading plain YAML before there is a Python: top-level keys that hold a word or a list of them.

# yaml_values FILE KEY: a value a line. Those of a nested list, as under `- pip:`, begin with "pip: ".
# It fails if the file lacks the key.
yaml_values() {
  tr '\r' '\n' <"$1" | LC_ALL=C awk -v key="$2" '
    function trim(text) { gsub(/^[ \t]+|[ \t]+$/, "", text); return text }
    function plain(text,   quote) {
      text = trim(text)
      quote = substr(text, 1, 1)
      if (quote != "\"" && quote != "\047") { sub(/(^|[ \t]+)#.*/, "", text); return text }
      text = substr(text, 2)
      sub(quote "[ \t]*(#[^" quote "]*)?$", "", text)
      gsub(quote == "\"" ? "\\\\\"" : "\047\047", quote, text)
      return text
    }
    function show(text, label,   i, letter, quote, item, more) {
      text = trim(text)
      if (text ~ /^[|>][-+]?([ \t]+#.*)?$/) { block = substr(text, 1, 1); margin = 0; return }
      while (text ~ /^\[/ && text !~ /\][ \t]*(#.*)?$/ && (getline more) > 0) {
        sub(/[ \t]#.*/, "", text)
        text = text " " trim(more)
      }
      if (text !~ /^\[/) { if ((text = plain(text)) != "" && text != "null") print label text; return }
      for (i = 2; i <= length(text); i++) {
        letter = substr(text, i, 1)
        if (quote == "" && (letter == "," || letter == "]")) {
          show(item, label); item = ""
          if (letter == "]") return
          continue
        }
        if (letter == quote) quote = ""
        else if (quote == "" && trim(item) ~ /^($|["\047])/ && (letter == "\"" || letter == "\047")) quote = letter
        item = item letter
      }
    }
    { sub(/^\357\273\277/, "") }
    /^[ \t]*(#|$)/ { next }
    block {
      match($0, /^ */)
      if (!margin) margin = RLENGTH
      if (margin && RLENGTH >= margin) { printf "%s%s", substr($0, margin + 1), block == "|" ? "\n" : " "; next }
      if (block == ">") print ""
      block = ""
    }
    /^[^ \t-]/ {
      inside = index($0, key ":") == 1
      if (inside) { found = 1; show(substr($0, length(key) + 2), "") }
      next
    }
    inside && match($0, /^ *- /) {
      indent = RLENGTH
      item = trim(substr($0, indent + 1))
      if (indent <= nested) nested = 0
      if (item ~ /^pip *:/) { nested = indent; sub(/^pip *:/, "", item) }
      show(item, nested ? "pip: " : "")
    }
    END { exit !found }
  '
}
