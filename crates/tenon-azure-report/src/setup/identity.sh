#!/usr/bin/env bash
# Gives Tenon a managed identity with the roles that it needs on one AKS cluster, and writes the
# identity's IDs to identity-values.yaml beside this script. It is safe to run again.
#
#   identity.sh [--enable-oidc-issuer]
#
# Sign in with `az login` as someone who may create identities and assign roles.
set -euo pipefail

subscription=''
cluster_group=''
cluster=''
location=''
node_group=''
namespace=''
audience=''
# If these two are empty, Azure is asked.
issuer=''
subnet=''
# Each role is followed by its scope.
roles=()

identity=tenon-$cluster
values=$(dirname -- "$0")/identity-values.yaml

# Git Bash would turn each /subscriptions/... into a Windows path.
export MSYS_NO_PATHCONV=1

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

change() {
  az "$@" --subscription="$subscription" --output=none
}

# On Windows, az ends its lines with CR.
ask() {
  az "$@" --subscription="$subscription" --output=tsv | tr -d '\r'
}

ask_identity() {
  ask identity show --resource-group="$cluster_group" --name="$identity" --query="$1"
}

ask_issuer() {
  ask aks show --resource-group="$cluster_group" --name="$cluster" --query=oidcIssuerProfile.issuerUrl
}

case "$*" in
  '') may_enable_issuer=false ;;
  --enable-oidc-issuer) may_enable_issuer=true ;;
  *) fail "the only option is --enable-oidc-issuer" ;;
esac
command -v az >/dev/null || fail "the Azure CLI, az, is not on PATH"

# AKS keeps the VNet that it manages in the node resource group.
if [[ -z $subnet ]]; then
  subnet=$(ask network vnet list --resource-group="$node_group" --query="[].subnets[] | [?name=='aks-subnet'].id")
  [[ -n $subnet && $subnet != *$'\n'* ]] ||
    fail "$node_group does not have exactly one subnet named aks-subnet; set subnet at the top of this script"
fi

[[ -n $issuer ]] || issuer=$(ask_issuer)
if [[ -z $issuer ]]; then
  [[ $may_enable_issuer == true ]] ||
    fail "the cluster's OIDC issuer is off. --enable-oidc-issuer turns it on for good, and restarts the API server"
  echo "Turning the OIDC issuer on"
  change aks update --resource-group="$cluster_group" --name="$cluster" --enable-oidc-issuer
  issuer=$(ask_issuer)
  [[ -n $issuer ]] || fail "the cluster still has no OIDC issuer"
fi

# Creating an identity again would drop its tags.
if ! ask_identity id >/dev/null 2>&1; then
  echo "Creating the identity $identity"
  change identity create --resource-group="$cluster_group" --name="$identity" --location="$location"
fi
client_id=$(ask_identity clientId)
principal_id=$(ask_identity principalId)
tenant_id=$(ask_identity tenantId)
[[ -n $client_id && -n $principal_id && -n $tenant_id ]] || fail "the identity $identity has no IDs yet; run this again"

echo "Letting the ServiceAccount $namespace/tenon sign in as $identity"
change identity federated-credential create --resource-group="$cluster_group" --identity-name="$identity" \
  --name=tenon --issuer="$issuer" --subject="system:serviceaccount:$namespace:tenon" --audiences="$audience"

for ((i = 0; i < ${#roles[@]}; i += 2)); do
  role=${roles[i]} scope=${roles[i + 1]}
  # Some versions of az fail on an assignment that exists.
  holders=$(ask role assignment list --role="$role" --scope="$scope" --query='[].principalId')
  if ! grep -qxF -e "$principal_id" <<<"$holders"; then
    echo "Granting $role on $scope"
    # With the type given, Azure does not wait for a new identity to replicate.
    change role assignment create --role="$role" --scope="$scope" \
      --assignee-object-id="$principal_id" --assignee-principal-type=ServicePrincipal
  fi
done

# In YAML's single quotes, only the quote itself needs escaping.
yaml_field() {
  local quote="'"
  printf "  %s: '%s'\n" "$1" "${2//$quote/$quote$quote}"
}

text=$(
  echo "# Written by identity.sh. Your own values go in values.yaml."
  echo "azure:"
  yaml_field clientID "$client_id"
  yaml_field subnetID "$subnet"
  yaml_field tenantID "$tenant_id"
)
if [[ -e $values && $(<"$values") != "$text" ]]; then
  backup=$(mktemp -- "$values.XXXXXX")
  mv -- "$values" "$backup"
  echo "Kept the earlier $values as $backup"
fi
printf '%s\n' "$text" >"$values"
echo "Wrote $values. New roles can take ten minutes to work."
