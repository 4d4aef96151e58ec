# A batch shell may not have read the profile that defines `module`.
for init in "${MODULESHOME-}/init/bash" /etc/profile.d/{lmod,modules}.sh /usr/share/lmod/lmod/init/bash /etc/profile; do
  type module &>/dev/null && break
  # shellcheck source=/dev/null
  [[ -r $init ]] && source "$init"
done
