# packaging/pack lays out the files, and defines the macros that are not defined here.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost
%global clamp_mtime_to_source_date_epoch 1
%global use_source_date_epoch_as_buildtime 1

# Debian's rpm has no macros for systemd. These take a unit; $1 counts the versions that remain.
%define stop_on_removal() if [ "$1" -eq 0 ]; then systemctl disable --now %1 || :; fi
%define restart_on_upgrade() if [ -d /run/systemd/system ]; then \
    systemctl daemon-reload || : \
    [ "$1" -eq 0 ] || systemctl try-restart %1 || : \
fi
%define reload_units if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

Name: certmine
Version: %{certmine_version}
Release: %{revision}
Summary: Fleet PKI
License: Apache-2.0
Packager: %{maintainer}

%description
Gives every host in a fleet its certificates and its trust.

%package master
Summary: Fleet PKI: the master and the operator's commands
Group: System/Daemons
Requires(pre): /usr/sbin/useradd

%description master
The master signs the requests of a fleet's hosts under policy, publishes CA
certificates to them, and shows that each change took effect.

%package agent
Summary: Fleet PKI: the agent for each host
Group: System/Daemons
Requires: ca-certificates

%description agent
The agent makes a host's keys, gets their certificates from the master, keeps
bundles and the trust store current, and reloads the services that use them.

%install
mkdir -p %{buildroot}
cp -a %{staged}/. %{buildroot}

%pre master
getent passwd certmine >/dev/null ||
    useradd --system --user-group --home-dir /var/lib/certmine --shell /sbin/nologin certmine

%post master
[ -d /var/lib/certmine ] || install -d -o certmine -g certmine -m 700 /var/lib/certmine
%reload_units

%preun master
%stop_on_removal certmine.service

%postun master
%restart_on_upgrade certmine.service
if [ "$1" -eq 0 ] && [ -e /etc/certmine/master.toml ]; then
    echo "/etc/certmine/master.toml is kept, and so are the CAs' keys in its state_dir," \
        "by default /var/lib/certmine."
fi

%post agent
%reload_units

%preun agent
%stop_on_removal certmine-agent.service

%postun agent
%restart_on_upgrade certmine-agent.service

%files master
%dir /etc/certmine
%dir /etc/certmine/master.d
/usr/bin/certmine
/usr/lib/systemd/system/certmine.service
/usr/share/bash-completion/completions/certmine
/usr/share/fish/vendor_completions.d/certmine.fish
/usr/share/zsh/site-functions/_certmine
%doc /usr/share/man/man1/certmine*.1.gz
%doc /usr/share/doc/certmine-master
%license /usr/share/licenses/certmine-master

%files agent
%dir /etc/certmine
%dir /etc/certmine/agent.d
/usr/bin/certmine-agent
/usr/lib/systemd/system/certmine-agent.service
/usr/share/bash-completion/completions/certmine-agent
/usr/share/fish/vendor_completions.d/certmine-agent.fish
/usr/share/zsh/site-functions/_certmine-agent
%doc /usr/share/man/man8/certmine-agent*.8.gz
%doc /usr/share/doc/certmine-agent
%license /usr/share/licenses/certmine-agent

%changelog
* %{date} %{maintainer} - %{version}-%{release}
- The changes are in CHANGELOG.md.
