# For /etc/kolla/globals.yml.
kolla_external_fqdn: cloud.example.com
kolla_internal_fqdn: internal.cloud.example.com
kolla_enable_tls_external: true
kolla_enable_tls_internal: true

# The agent writes HAProxy's files and commits them.
kolla_externally_managed_cert: true
haproxy_socket_level_admin: true

kolla_copy_ca_into_containers: true
# On Rocky, /etc/pki/tls/certs/ca-bundle.crt.
openstack_cacert: /etc/ssl/certs/ca-certificates.crt

# The rest is for HTTP-01 alone. Kolla routes challenges only on Horizon's frontends, and only
# when this is the word "yes". Leave the inventory's [letsencrypt:children] empty, so that
# Kolla's own ACME client runs nowhere.
enable_letsencrypt: "yes"
letsencrypt_email: ops@example.com
# Keeps the container copying both files when it starts.
letsencrypt_managed_certs: ""
acme_client_servers:
  - server certmine pki.example.com:7480
