"""Finding domains, uploading to them and moving their traffic."""

from playwright.sync_api import expect

from tests.server import eventually, png

PETS = {"cat": 0.9, "dog": 0.1}
BIRDS = {"tit": 0.9, "wren": 0.1}


def traffic(server, name):
    return server.client.get(f"/v1/domains/{name}").json()["traffic"]


def test_the_list_holds_a_page_and_search_finds_what_lies_beyond(user, server, bundle, name):
    names, data = [f"{name}-{number:02}" for number in range(52)], bundle(PETS)
    for domain in names:
        server.push(domain, data, tenant=name)
    user.sign_in(key=server.new_key(name, domains=[f"{name}-*"]))
    expect(user.domains).to_have_text(names[:50])
    user.button("Show more").click()
    expect(user.domains).to_have_text(names)
    search = user.page.get_by_label("Search domains")
    search.press_sequentially(f"{name[-2:]}-51")
    expect(user.domains).to_have_text([names[51]])
    search.fill("a&b=c")
    expect(user.page.get_by_text("No match")).to_be_visible()


def test_a_new_domain_is_uploaded_but_never_over_an_old_one(user, server, bundle, name):
    server.push(f"{name}-old", bundle(PETS))
    user.sign_in()
    user.button("New domain").click()
    user.dialog.get_by_role("textbox", name="Name").fill(f"{name}-old")
    user.dialog.get_by_label("Tenant").fill(name)
    user.attach(b"not a bundle")
    user.button("Upload").click()
    expect(user.alert).to_contain_text("already a domain")
    user.dialog.get_by_role("textbox", name="Name").fill(name)
    user.button("Upload").click()
    expect(user.alert).to_contain_text("make a bundle with modserve train")
    user.drop({"pets.safetensors": bundle(PETS, accuracy=0.9125001)}, user.dialog.get_by_text("Stage it"))
    user.confirm("Upload")
    expect(user.row("v1")).to_contain_text("91.3%")
    expect(user.page.locator(".facts")).to_have_text(f"v1 livetenant {name} · 2 labels")


def test_a_staged_version_goes_through_canary_live_and_rollback(user, server, bundle, name):
    server.push(name, bundle(PETS), tenant=name)
    user.sign_in(f"domains/{name}", server.new_key(name, "manage"))
    user.button("Upload a version").click()
    user.attach(bundle(PETS, accuracy=0.95))
    user.confirm("Upload")
    expect(user.row("v2")).to_contain_text("no traffic")
    expect(user.row("v1")).to_contain_text("not measured")
    expect(user.button("Roll back")).to_be_disabled()

    user.button("Canary").click()
    user.dialog.get_by_label("Percent").fill("12.5")
    user.confirm("Set canary")
    expect(user.row("v1")).to_contain_text("live 87.5%")
    assert traffic(server, name) == {"version": 1, "canary": {"version": 2, "percent": 12.5}}
    expect(user.row("v2")).to_contain_text("none yet")
    server.client.post(f"/v1/domains/{name}/classify?version=2", content=png(0))
    expect(user.row("v2")).to_contain_text("1 image")  # with no click or reload
    user.button("End canary").click()
    user.confirm("End canary")
    expect(user.row("v2")).to_contain_text("no traffic")

    user.button("Make live").click()
    user.confirm("Make live")
    expect(user.page.get_by_role("list", name="Domains")).to_contain_text("v2 live")
    user.button("Roll back").click()
    expect(user.dialog).to_contain_text("Roll back to version 1?")
    user.confirm("Roll back")
    user.button("Delete", user.row("v2")).click()
    user.confirm("Delete")
    expect(user.row("v2")).to_have_count(0)
    assert traffic(server, name) == {"version": 1, "canary": None}

    user.link("History").click()
    changes = ["Deleted v2", *["Rolled back", "Moved traffic"] * 2, "Uploaded v2", "Uploaded v1"]
    expect(user.page.locator("tbody strong")).to_have_text(changes)


def test_changed_labels_need_consent_for_that_very_change(user, server, bundle, name):
    server.push(name, bundle(PETS))
    user.sign_in(f"domains/{name}/versions")
    user.button("Upload a version").click()
    user.attach(bundle({"owl": 0.5, "jay": 0.5}))
    user.dialog.get_by_label("It takes all traffic").check()
    user.button("Upload").click()
    expect(user.alert).to_contain_text("removes 2 of the labels")
    force = user.dialog.get_by_label("Force it")
    force.check()
    user.attach(bundle(BIRDS))
    expect(force).to_have_count(0)
    user.button("Upload").click()
    force.check()
    assert traffic(server, name)["version"] == 1
    user.confirm("Upload")
    assert server.client.get(f"/v1/domains/{name}").json()["labels"] == [*BIRDS]

    user.button("Roll back").click()
    user.button("Roll back", user.dialog).click()
    force.check()
    user.confirm("Roll back")
    user.link("History").click()
    expect(user.page.get_by_text("forced")).to_have_count(2)


def test_a_stale_page_does_not_undo_anothers_change(user, server, bundle, name):
    server.push(name, bundle(PETS))
    server.push(name, bundle(PETS, accuracy=0.5), activate=False)
    user.sign_in(f"domains/{name}/versions")
    user.button("Canary").click()
    server.push(name, bundle(PETS, accuracy=0.6))
    user.button("Set canary").click()
    expect(user.alert).to_contain_text("has changed since this page read it, to v3 live")
    user.confirm("Cancel")
    expect(user.page.locator(".facts")).to_contain_text("v3 live")
    assert traffic(server, name) == {"version": 3, "canary": None}


def test_deleting_a_domain_takes_its_name(user, server, bundle, name):
    server.push(name, bundle(PETS), tenant=name)
    user.sign_in(f"domains/{name}/versions", server.new_key(name, "manage", domains=[name]))
    user.button("Delete domain").click()
    user.dialog.get_by_label("Type its name").fill("yes")
    user.button("Delete").click()
    expect(user.alert).to_contain_text("not its name")
    assert traffic(server, name)["version"] == 1
    user.dialog.get_by_label("Type its name").fill(name)
    user.confirm("Delete")
    expect(user.page.get_by_text("No domains yet")).to_be_visible()
    assert server.client.get(f"/v1/domains/{name}").status_code == 404


def test_a_lost_connection_is_named_and_can_be_tried_again(user, server, bundle, name):
    server.push(name, bundle(PETS))
    user.sign_in(f"domains/{name}")
    expect(user.domains.first).to_be_visible()
    expect(user.link("Versions")).to_be_visible()
    user.page.context.set_offline(True)
    user.link("Versions").click()
    expect(user.alert).to_contain_text("The server did not answer")
    user.page.context.set_offline(False)
    user.button("Try again").click()
    expect(user.row("v1")).to_be_visible()


def test_escape_does_not_hide_the_outcome_of_a_change_on_its_way(user, server, bundle, name):
    server.push(name, bundle(PETS))
    user.sign_in(f"domains/{name}")
    user.button("Upload a version").click()
    user.attach(b"not a bundle")
    held = []
    user.page.route("**/versions?*", lambda route: held.append(route))
    user.button("Upload").click()
    eventually(lambda: user.page.keyboard.press("Escape") or held)
    held[0].continue_()
    expect(user.alert).to_contain_text("make a bundle with modserve train")
    expect(user.alert).to_be_visible()
    user.page.keyboard.press("Escape")
    expect(user.page.locator("dialog")).to_have_count(0)
